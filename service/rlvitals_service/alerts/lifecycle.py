"""Raising, changing and resolving a run's alerts, and grouping them into incidents. No I/O.

An incident gives one notification when it begins, one if it turns critical, and one when it ends.
"""

from collections.abc import Callable, Iterator

import msgspec

from rlvitals_service.alerts.model import SEVERITIES, Alert, AlertState, Notification
from rlvitals_service.alerts.rules import liveness
from rlvitals_service.alerts.rules.base import AlertUpdate

# An alert this soon after an incident's latest is a symptom of it. A later one is a new incident.
_RELATED_STEPS = 25
_RELATED_SECONDS = 300.0  # For liveness alerts, during which no step closes.


class Incident(msgspec.Struct):
    """Alerts that are notified together. `notified_critical` is for receivers of nothing less."""

    alerts: list[Alert]
    notified: bool = False
    notified_critical: bool = False

    def is_related(self, alert: Alert) -> bool:
        latest = self.alerts[-1]
        if is_liveness(alert) != is_liveness(latest):
            return False
        if is_liveness(alert):
            return alert.fired_at - latest.fired_at <= _RELATED_SECONDS
        return alert.first_step - _RELATED_STEPS <= latest.step <= alert.step + _RELATED_STEPS

    def notification(self, state: AlertState, now: float) -> Notification:
        lead = self.alerts[0]
        severity = max((alert.severity for alert in self.alerts), key=SEVERITIES.index)
        copies = [msgspec.structs.replace(alert) for alert in self.alerts]
        return Notification(lead.incident, lead.run, state, severity, now, copies)


class Incidents(msgspec.Struct):
    """A run's open incidents, and when each muted rule may notify again. Stored by field name."""

    open: list[Incident] = []
    mutes: dict[str, float] = {}

    def alerts(self) -> Iterator[Alert]:
        return (alert for incident in self.open for alert in incident.alerts)

    def firing(self, role: str) -> dict[str, Alert]:
        """A role's firing alerts, by rule."""
        return {a.rule: a for a in self.alerts() if a.role == role and a.state == "firing"}


class Lifecycle:
    """Changes a run's `Incidents`, and collects what is then to be stored and sent.

    Attributes:
        changed: The alerts that were raised or changed, by id.
    """

    def __init__(self, incidents: Incidents) -> None:
        self.incidents = incidents
        self.changed: dict[int, Alert] = {}
        self.notifications: list[Notification] = []
        self.raised: list[Alert] = []

    def raise_alert(self, alert: Alert) -> None:
        """Its id is negative until `assign_ids`, since only a commit can hand out real ones."""
        self.raised.append(alert)
        alert.id = alert.incident = -len(self.raised)
        self.changed[alert.id] = alert
        if (until := self.incidents.mutes.get(alert.rule, 0.0)) > alert.fired_at:
            alert.muted_until = until
        for incident in self.incidents.open:
            if incident.is_related(alert):
                alert.incident = incident.alerts[0].incident
                incident.alerts.append(alert)
                return
        self.incidents.open.append(Incident([alert]))

    def update(self, alert: Alert, update: AlertUpdate, now: float, step: int) -> None:
        self.changed[alert.id] = alert
        if update.note:
            alert.message += f" {update.note}"
        if update.escalate:
            alert.severity, alert.escalated = "critical", True
        if update.resolution:
            alert.state, alert.resolved_at, alert.resolution = "resolved", now, update.resolution
            alert.resolved_step = step if update.resolution == "recovered" else None

    def reword(self, alert: Alert, better: Alert) -> None:
        """Give a firing alert a better explanation. It is not notified again."""
        if (alert.message, alert.suspects) != (better.message, better.suspects):
            self.changed[alert.id] = alert
            alert.message, alert.suspects = better.message, better.suspects

    def acknowledge(self, stored: Alert) -> None:
        self._edit(stored).acknowledged = True

    def mute(self, stored: Alert, until: float | None) -> None:
        """Keep an alert's rule from notifying until then. None unmutes it."""
        self.incidents.mutes[stored.rule] = until or 0.0
        for alert in (stored, *self.incidents.alerts()):
            if alert.rule == stored.rule:
                self._edit(alert).muted_until = until

    def settle(self, now: float) -> None:
        """Once all of a step's alerts are in, add the notifications due and drop what has ended."""
        for incident in list(self.incidents.open):
            firing = [alert for alert in incident.alerts if alert.state == "firing"]
            audible = [a for a in firing if a.severity != "info" and not a.is_muted(now)]
            critical = any(alert.severity == "critical" for alert in audible)
            if (audible and not incident.notified) or (critical and not incident.notified_critical):
                if not incident.notified:
                    incident.alerts.sort(key=lambda alert: alert not in audible)
                incident.notified, incident.notified_critical = True, critical
                self.notifications.append(incident.notification("firing", now))
            elif not firing:
                self.incidents.open.remove(incident)
                if incident.notified:
                    self.notifications.append(incident.notification("resolved", now))

    def assign_ids(self, new_id: Callable[[], int]) -> None:
        """Replace the provisional ids, wherever they were copied to."""
        ids = {alert.id: new_id() for alert in self.raised}
        copies = [alert for each in self.notifications for alert in each.alerts]
        for alert in (*self.raised, *copies):
            alert.id = ids.get(alert.id, alert.id)
            alert.incident = ids.get(alert.incident, alert.incident)
        for notification in self.notifications:
            notification.incident = ids.get(notification.incident, notification.incident)
        self.changed = {alert.id: alert for alert in self.changed.values()}

    def _edit(self, stored: Alert) -> Alert:
        """An open incident has its own copy of an alert, and that is the one to change."""
        alert = next((each for each in self.incidents.alerts() if each.id == stored.id), stored)
        self.changed[alert.id] = alert
        return alert


def is_liveness(alert: Alert) -> bool:
    return alert.rule in liveness.NAMES

"""Grouping a run's alerts, so that one incident gives one notification and one resolution."""

from collections.abc import Callable, Iterator

import msgspec

from rlvitals_service.alerts.model import SEVERITIES, Alert, AlertState, Notification, Resolution
from rlvitals_service.alerts.rules import LIVENESS

RELATED_STEPS = 25
"""An alert this soon after an incident's latest is a symptom of it. A later one is news."""
_RELATED_SECONDS = 300.0


class Incident(msgspec.Struct):
    """`notified_critical` is for the receivers that take nothing less."""

    alerts: list[Alert]
    notified: bool = False
    notified_critical: bool = False

    def takes(self, alert: Alert) -> bool:
        latest = self.alerts[-1]
        if (alert.rule in LIVENESS) != (latest.rule in LIVENESS):
            return False
        if alert.rule in LIVENESS:
            return alert.fired_at - latest.fired_at <= _RELATED_SECONDS
        return alert.first_step - RELATED_STEPS <= latest.step <= alert.step + RELATED_STEPS

    def notification(self, state: AlertState, now: float) -> Notification:
        lead = self.alerts[0]
        severity = max((alert.severity for alert in self.alerts), key=SEVERITIES.index)
        alerts = [msgspec.structs.replace(alert) for alert in self.alerts]
        return Notification(lead.incident, lead.run, state, severity, now, alerts)


class Incidents(msgspec.Struct):
    """A run's open incidents, and when each muted rule may notify again."""

    open: list[Incident] = []
    mutes: dict[str, float] = {}

    def alerts(self) -> Iterator[Alert]:
        return (alert for incident in self.open for alert in incident.alerts)

    def firing(self, role: str) -> dict[str, Alert]:
        return {a.rule: a for a in self.alerts() if a.role == role and a.state == "firing"}

    def raise_alert(self, alert: Alert, new_id: Callable[[], int]) -> None:
        alert.id = alert.incident = new_id()
        if self.mutes.get(alert.rule, 0.0) > alert.fired_at:
            alert.muted_until = self.mutes[alert.rule]
        for incident in self.open:
            if incident.takes(alert):
                alert.incident = incident.alerts[0].incident
                incident.alerts.append(alert)
                return
        self.open.append(Incident([alert]))

    def notifications(self, now: float) -> list[Notification]:
        """What is due, once all of a step's alerts are in. Ended incidents are dropped."""
        due = []
        for incident in list(self.open):
            firing = [alert for alert in incident.alerts if alert.state == "firing"]
            loud = [a for a in firing if a.severity != "info" and not a.is_muted(now)]
            critical = any(alert.severity == "critical" for alert in loud)
            if (loud and not incident.notified) or (critical and not incident.notified_critical):
                if not incident.notified:
                    incident.alerts.sort(key=lambda alert: alert not in loud)
                incident.notified, incident.notified_critical = True, critical
                due.append(incident.notification("firing", now))
            elif not firing:
                self.open.remove(incident)
                if incident.notified:
                    due.append(incident.notification("resolved", now))
        return due


def resolve(alert: Alert, now: float, why: Resolution, step: int | None = None) -> None:
    alert.state, alert.resolved_at, alert.resolution = "resolved", now, why
    alert.resolved_step = step

"""Raising, changing and resolving a run's alerts, and grouping them into incidents. No I/O.

An incident gives one notification when it begins and one when it ends. In between, it gives one
when it turns critical, or when an alert gets ten times worse or names another suspect or cause.
"""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from rlvitals_service.alerts.blocks import kind_of
from rlvitals_service.alerts.incidents import (
    Incident,
    Incidents,
    is_about_speed,
    is_liveness,
    is_relapse,
)
from rlvitals_service.alerts.model import SEVERITIES, Alert, AlertState, Notification, Reason
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation
from rlvitals_service.alerts.rules.nonfinite import NONFINITE
from rlvitals_service.alerts.watch import CutShort, main_suspects

UPDATE_SIZE_RULES = ("approxkl", "clipfrac")
_WITH_ITS_LAUNCH = ("relaunched", "finished", "stopped")


class Lifecycle:
    """Changes a run's `Incidents`, and collects what is then to be stored and sent.

    Args:
        rule_order: The rules' names, with causes before the symptoms that they bring.

    Attributes:
        changed: The alerts that were raised or changed, by id.
        worsened: Those that changed in a way that people should hear of.
    """

    def __init__(self, incidents: Incidents, rule_order: Iterable[str]) -> None:
        self.incidents = incidents
        self.changed: dict[int, Alert] = {}
        self.notifications: list[Notification] = []
        self.raised: list[Alert] = []
        self.worsened: list[Alert] = []
        self.ended: list[Alert] = []
        self._places = {name: place for place, name in enumerate(rule_order)}

    def raise_alert(self, alert: Alert, said: Explanation, magnitude: float | None = None) -> None:
        """Add a new alert, or let an old one fire again if this is only its recurrence.

        A new one's id is negative until `assign_ids`, since only a commit can hand out real ones.
        """
        if earlier := self._recurring(alert, said):
            earlier.state, earlier.severity = "firing", alert.severity
            earlier.resolution = earlier.resolved_at = earlier.resolved_step = None
            earlier.recurrences += 1
            self.incidents.watch(earlier).see(magnitude, alert.step)
            self.revise(earlier, alert, said, at_once=True)
            return
        self.raised.append(alert)
        alert.id = alert.incident = -len(self.raised)
        self.changed[alert.id] = alert
        if (until := self.incidents.mutes.get(alert.rule, 0.0)) > alert.fired_at:
            alert.muted_until = until
        before = self.incidents.watches.get(alert.role, {}).pop(alert.rule, None)
        watch = self.incidents.watch(alert)
        watch.cut_short = before.cut_short if before else None
        watch.see(magnitude, alert.step)
        watch.adopt(said)
        if self._take_over(alert):
            watch.news = "spread"
        elif incident := self._incident_for(alert):
            if self._names_another_suspect(alert, incident):
                watch.news = "suspect"
            alert.incident = incident.id
            incident.alerts.append(alert)
        else:
            self.incidents.open.append(Incident([alert]))

    def update(self, alert: Alert, update: AlertUpdate, now: float, step: int) -> None:
        self.changed[alert.id] = alert
        if update.note:
            alert.message += f" {update.note}"
        if update.escalate:
            self._escalate(alert)
            self._note_news(alert, step)
        if update.resolution:
            alert.state, alert.resolved_at, alert.resolution = "resolved", now, update.resolution
            alert.resolved_step = step if update.resolution == "recovered" else None
            alert.severity = alert.highest_severity
            self.ended.append(alert)
            watch = self.incidents.watch(alert)
            watch.ended = alert if watch.is_harmless and alert.resolution == "recovered" else None
            if alert.resolution in _WITH_ITS_LAUNCH and not is_liveness(alert):
                watch.cut_short = CutShort(now, alert.last_good_step)

    def revise(self, alert: Alert, latest: Alert, said: Explanation, at_once: bool = False) -> None:
        """Bring a firing alert up to date with `latest`, the alert that would be raised now."""
        watch = self.incidents.watch(alert)
        self.changed[alert.id] = alert
        alert.latest_step = latest.step
        alert.latest_value = latest.value if latest.metric == alert.metric else None
        if latest.severity == "critical":
            at_once |= alert.severity != "critical"
            self._escalate(alert)
        elif alert.severity == "critical" and watch.has_eased:
            alert.severity, watch.heard_critical, at_once = latest.severity, False, True
            watch.heard_magnitude = watch.magnitude
            self._rearm_critical(alert)
        was_harmless = watch.is_harmless
        if at_once or watch.is_worse or watch.believes(alert, said):
            alert.message, alert.suspects = latest.message, latest.suspects
            watch.adopt(said)
        self._note_news(alert, latest.step, turned_harmful=was_harmless and not watch.is_harmless)

    def promote(self, alert: Alert, latest: Alert) -> None:
        """An alert that stood aside now matters. It joins the incident that `latest` would."""
        alone, alert.severity = self.incidents.of(alert), latest.severity
        related = (each for each in reversed(self.incidents.open) if each.is_related(latest))
        joined = next((each for each in related if each.alert_like(alert) is None), None)
        if joined and alone and len(alone.alerts) == 1:
            self.incidents.open.remove(alone)
            alert.incident = joined.id
            joined.alerts.append(alert)

    def reword(self, alert: Alert, better: Alert) -> None:
        """Give a firing liveness alert a better explanation. It is not notified again."""
        if (alert.message, alert.suspects) != (better.message, better.suspects):
            self.changed[alert.id] = alert
            alert.message, alert.suspects = better.message, better.suspects

    def acknowledge(self, stored: Alert, acknowledged: bool) -> None:
        self._edit(stored).acknowledged = acknowledged

    def mute(self, rule: str, stored: Iterable[Alert], until: float | None) -> None:
        """Keep a rule from notifying until then, and say so on its alerts. None unmutes it."""
        self.incidents.mutes[rule] = until or 0.0
        for alert in stored:
            if alert.rule == rule:
                self._edit(alert).muted_until = until

    def settle(self, now: float) -> None:
        """Once all of a step's alerts are in, add the notifications due and drop what has ended."""
        for incident in list(self.incidents.open):
            ordered = self.by_likelihood(incident.alerts, now)
            for alert in ordered:
                if alert.leads != (alert is ordered[0]):
                    self._edit(alert).leads = alert is ordered[0]
            if firing := [alert for alert in ordered if alert.state == "firing"]:
                self._announce(incident, ordered, firing, now)
                continue
            self.incidents.open.remove(incident)
            if incident.notified:
                self._notify(incident, "resolved", ordered, ordered, now)
            has_symptoms = not any(is_liveness(a) or is_about_speed(a) for a in ordered)
            if has_symptoms and all(a.resolution == "recovered" for a in ordered):
                self.incidents.recovered = incident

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

    def _recurring(self, alert: Alert, said: Explanation) -> Alert | None:
        """The recovered alert that this one only repeats. Its incident is then open."""
        watch = self.incidents.watch(alert)
        if said.is_harmless and watch.ended and watch.attempt == alert.attempt:
            earlier, watch.ended, watch.is_quiet = self._edit(watch.ended), None, True
            if self.incidents.of(earlier) is None:
                recovered = self.incidents.recovered
                if recovered and recovered.id == earlier.incident:
                    self._reopen(recovered)
                else:
                    self.incidents.open.append(Incident([earlier]))
            return earlier
        for incident in reversed(self.incidents.open):
            old = incident.alert_like(alert)
            if old and is_relapse(alert, old):
                watch.ended = None
                return old
        return None

    def _take_over(self, alert: Alert) -> bool:
        """Put an alert in the place of the one that it supersedes, if there is one."""
        for incident in self.incidents.open:
            if (old := incident.alert_like(alert)) and old.resolution == "superseded":
                alert.incident, old.leads, incident.worsened_step = incident.id, False, alert.step
                incident.alerts = [*(each for each in incident.alerts if each is not old), alert]
                return True
        return False

    def _incident_for(self, alert: Alert) -> Incident | None:
        def takes(incident: Incident) -> bool:
            return incident.is_related(alert) and incident.alert_like(alert) is None

        if found := next(filter(takes, self.incidents.open), None):
            return found
        recovered = self.incidents.recovered
        if recovered is None or not takes(recovered):
            return None
        causes = [a for a in recovered.alerts if not self.incidents.watch(a).is_harmless]
        if self.by_likelihood([*causes, alert], alert.fired_at)[0] is not alert:
            return self._reopen(recovered)
        return None

    def _reopen(self, incident: Incident) -> Incident:
        incident.notified = incident.notified_critical = incident.is_history = False
        self.incidents.recovered = None
        self.incidents.open.append(incident)
        return incident

    def _names_another_suspect(self, alert: Alert, incident: Incident) -> bool:
        """A symptom's suspects are news only if none were named, or others of the same label."""
        heard = {name for a in incident.alerts for name in self.incidents.watch(a).heard_suspects}
        new = [name for name in main_suspects(alert.suspects) if name not in heard]
        if not new or is_liveness(alert):
            return False
        labels = {name.partition("=")[0] for name in heard if not name.startswith("criterion=")}
        leads = self.by_likelihood([*incident.alerts, alert], alert.fired_at)[0] is alert
        return leads or not labels or new[0].partition("=")[0] in labels

    def _escalate(self, alert: Alert) -> None:
        alert.escalated |= "critical" not in alert.severities
        alert.severity = "critical"
        watch = self.incidents.watch(alert)
        watch.critical_at = watch.steps

    def _rearm_critical(self, eased: Alert) -> None:
        """If nothing else in its incident is critical, turning so again will be news."""
        incident = self.incidents.of(eased)
        assert incident  # The alert is firing.
        firing = [alert for alert in incident.alerts if alert.state == "firing"]
        incident.notified_critical &= any(alert.severity == "critical" for alert in firing)

    def _note_news(self, alert: Alert, step: int, turned_harmful: bool = False) -> None:
        """If the alert has changed in a way that matters, it needs attention again."""
        watch = self.incidents.watch(alert)
        reason: Reason
        if alert.severity == "critical" and not watch.heard_critical:
            reason = "critical"
        elif turned_harmful or (watch.is_worse and not watch.is_harmless):
            reason = "worse"
        elif set(main_suspects(alert.suspects)) - {*watch.heard_suspects} and not watch.is_harmless:
            reason = "suspect"
        else:
            watch.heard_magnitude = watch.magnitude if watch.is_worse else watch.heard_magnitude
            return
        # Turning critical is told once for a whole incident, so it is not this alert's own news.
        if reason != "critical" or watch.is_worse:
            watch.news = "worse" if reason == "critical" else reason
        watch.hear(alert)
        alert.acknowledged = watch.is_quiet = False
        self.worsened.append(alert)
        if incident := self.incidents.of(alert):
            incident.worsened_step = step

    def _announce(
        self, incident: Incident, ordered: Sequence[Alert], firing: Sequence[Alert], now: float
    ) -> None:
        """Notify of an open incident, if it is new or has news."""
        watch = self.incidents.watch
        audible = [a for a in firing if not (_is_silenced(a, now) or watch(a).is_quiet)]
        is_due = any(a.severity != "info" and watch(a).held_until <= now for a in audible)
        if incident.is_history or not is_due:
            return
        causes = {kind_of(a.cause) for a in audible if a.cause and a.severity != "info"}
        critical = any(alert.severity == "critical" for alert in audible)
        reason = next(filter(None, (watch(alert).news for alert in audible)), None)
        reason = reason or ("cause" if causes - {*incident.heard_causes} else None)
        if critical and not incident.notified_critical:
            reason = "critical"
        if incident.notified and reason is None:
            return
        reason = reason if incident.notified else None
        self._notify(incident, "firing", ordered, audible, now, reason)
        incident.notified = True
        incident.notified_critical |= critical
        incident.heard_causes = sorted({*incident.heard_causes, *causes})
        for alert in audible:
            watch(alert).hear(alert)
            watch(alert).news = None

    def _notify(
        self,
        incident: Incident,
        state: AlertState,
        ordered: Sequence[Alert],
        weighed: Sequence[Alert],
        now: float,
        reason: Reason | None = None,
    ) -> None:
        """`weighed` are the alerts that give the notification its severity."""
        severity = max((alert.severity for alert in weighed), key=SEVERITIES.index)
        copies = [msgspec.structs.replace(alert) for alert in ordered]
        # An incident that an earlier version notified has no count.
        sequence = max(incident.notifications, int(incident.notified))
        incident.notifications = sequence + 1
        self.notifications.append(
            Notification(incident.id, copies[0].run, state, severity, now, copies, reason, sequence)
        )

    def by_likelihood(self, alerts: Sequence[Alert], now: float) -> list[Alert]:
        """The likeliest cause first. What was undone, or is not worth telling, is none.

        Updates that are too large also pull the trainer away from its samplers. So they come
        before whatever began after them. A NaN can't explain an alert that had already fired.
        """
        updates = [alert for alert in alerts if alert.rule in UPDATE_SIZE_RULES]

        def order(alert: Alert) -> tuple[bool, bool, int, int]:
            is_void = alert.resolution in ("rollback", "disabled") or _is_silenced(alert, now)
            earlier = [each for each in updates if each.first_step < alert.first_step]
            place = max(map(self._place, [alert, *earlier]))
            return is_void, self.incidents.watch(alert).is_harmless, place, alert.first_step

        ordered = sorted(alerts, key=order)
        if len(ordered) > 1 and ordered[0].rule == NONFINITE.name:
            nonfinite, rival = ordered[:2]
            is_as_credible = order(rival)[:2] == order(nonfinite)[:2]
            if is_as_credible and rival.step < nonfinite.first_step:
                ordered[:2] = rival, nonfinite
        return ordered

    def _place(self, alert: Alert) -> int:
        return self._places.get(alert.rule, len(self._places))

    def _edit(self, stored: Alert) -> Alert:
        """The state may have its own copy of an alert, and that is the one to change."""
        alert = next((each for each in self.incidents.remembered() if each.id == stored.id), stored)
        self.changed[alert.id] = alert
        return alert


def _is_silenced(alert: Alert, now: float) -> bool:
    return alert.severity == "info" or alert.is_muted(now)

"""A run's incidents: the groups of alerts that are notified together. Stored by field name."""

from collections.abc import Iterator

import msgspec

from rlvitals_service.alerts.model import RELATED_STEPS, Alert
from rlvitals_service.alerts.rules import liveness
from rlvitals_service.alerts.rules.diagnosed import MISMATCH
from rlvitals_service.alerts.rules.timing import SLOW_STEP
from rlvitals_service.alerts.watch import Watch, main_suspects

_RELATED_SECONDS = 300.0  # For liveness alerts, during which no step closes.


class Incident(msgspec.Struct):
    """Alerts that are notified together, at most one for each rule and role.

    Attributes:
        alerts: In the order in which they fired.
        worsened_step: Where one of them last changed enough for people to be told again.
        notifications: How many it has given.
        is_history: It comes from an imported file, so nobody was told.
        heard_causes: The kinds of cause that its notifications have named.
    """

    alerts: list[Alert]
    notified: bool = False
    notified_critical: bool = False
    worsened_step: int | None = None
    notifications: int = 0
    is_history: bool = False
    heard_causes: list[str] = []

    def __post_init__(self) -> None:
        # An earlier version stored every alert of a rule that flapped.
        latest = {(alert.rule, alert.role): alert for alert in self.alerts}
        self.alerts = [alert for alert in self.alerts if latest[alert.rule, alert.role] is alert]

    @property
    def id(self) -> int:
        return self.alerts[0].incident

    def alert_like(self, alert: Alert) -> Alert | None:
        """Its latest alert of the same rule and role."""
        alike = (a for a in reversed(self.alerts) if (a.rule, a.role) == (alert.rule, alert.role))
        return next(alike, None)

    def is_related(self, alert: Alert) -> bool:
        latest = self.alerts[-1]
        if is_liveness(alert) != is_liveness(latest) or is_aside(alert) or is_aside(latest):
            return False
        if is_liveness(alert):
            return alert.fired_at - latest.fired_at <= _RELATED_SECONDS
        return any(
            alert.first_step - RELATED_STEPS <= step <= alert.step + RELATED_STEPS
            for step in (latest.step, self.worsened_step)
            if step is not None
        )


class Incidents(msgspec.Struct):
    """A run's open incidents.

    Attributes:
        mutes: When each muted rule may notify again.
        recovered: The latest incident to recover. It opens again if its symptoms follow.
    """

    open: list[Incident] = []
    mutes: dict[str, float] = {}
    watches: dict[str, dict[str, Watch]] = {}
    recovered: Incident | None = None

    def alerts(self) -> Iterator[Alert]:
        return (alert for incident in self.open for alert in incident.alerts)

    def remembered(self) -> Iterator[Alert]:
        """Its copies of alerts: those of open incidents, then those that may yet open again."""
        yield from self.alerts()
        yield from self.recovered.alerts if self.recovered else ()
        yield from (w.ended for role in self.watches.values() for w in role.values() if w.ended)

    def harmful(self) -> list[Alert]:
        """The alerts that could explain another: not harmless, and firing or lately recovered."""
        alerts = [*self.alerts(), *(self.recovered.alerts if self.recovered else ())]
        standing = (
            a for a in alerts if a.resolution in (None, "recovered") and a.severity != "info"
        )
        return [a for a in standing if not (self.watch(a).is_harmless or is_about_speed(a))]

    def firing(self, role: str) -> dict[str, Alert]:
        """A role's firing alerts, by rule."""
        return {a.rule: a for a in self.alerts() if a.role == role and a.state == "firing"}

    def of(self, alert: Alert) -> Incident | None:
        return next((each for each in self.open if each.id == alert.incident), None)

    def watch(self, alert: Alert) -> Watch:
        """That of the alert's rule and role, begun now if there is none."""
        watches = self.watches.setdefault(alert.role, {})
        if alert.rule not in watches:
            watches[alert.rule] = Watch(
                alert.attempt,
                heard_suspects=main_suspects(alert.suspects),
                heard_critical=alert.severity == "critical",
            )
        return watches[alert.rule]


def is_liveness(alert: Alert) -> bool:
    return alert.rule in liveness.NAMES


def is_aside(alert: Alert) -> bool:
    """Whether it is about speed, or notes what may be a model's normal state. It stands alone."""
    return is_about_speed(alert) or (alert.rule == MISMATCH.name and alert.severity == "info")


def is_about_speed(alert: Alert) -> bool:
    """Such an alert says nothing of the model, so it has no last good step and causes no other."""
    return alert.rule == SLOW_STEP.name


def is_relapse(alert: Alert, earlier: Alert) -> bool:
    """Whether an alert only takes up again where an earlier one of its rule recovered."""
    if earlier.resolved_step is None or earlier.resolved_at is None:
        return False
    if is_aside(alert) != is_aside(earlier):
        return False
    if (earlier.metric, earlier.attempt) != (alert.metric, alert.attempt):
        return False
    if is_liveness(alert):
        return alert.fired_at - earlier.resolved_at <= _RELATED_SECONDS
    return alert.first_step - earlier.resolved_step <= RELATED_STEPS

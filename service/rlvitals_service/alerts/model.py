"""Alerts and notifications. Both are stored, and sent to clients, by their fields' names."""

from typing import Literal

import msgspec

from rlvitals.outliers import Outlier

Severity = Literal["info", "warning", "critical"]
AlertState = Literal["firing", "resolved"]
Resolution = Literal[
    "recovered",
    "rollback",
    "disabled",
    "unreported",
    "relaunched",
    "finished",
    "stopped",
    "superseded",
]
Reason = Literal["critical", "worse", "suspect", "spread", "cause"]  # Why people are told again.
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
# An alert this soon after an incident's latest is a symptom of it. A later one is a new incident.
RELATED_STEPS = 25


class NamedCause(msgspec.Struct, frozen=True):
    """One finding of a diagnosis of rollouts. `where` is the slice that it is confined to."""

    cause: str
    evidence: str
    fix: str
    where: dict[str, str] = {}


class FirstReport(msgspec.Struct, frozen=True):
    """What an alert showed when it fired, in the fields that follow the latest steps."""

    severity: Severity
    message: str
    suspects: list[dict[str, str]]


class Alert(msgspec.Struct, kw_only=True):
    """One rule firing on one role of a run.

    Its `message`, `suspects`, `cause` and `severity` follow the latest steps that show the trouble.
    Once it has ended, `severity` is the highest that it reached.

    Attributes:
        step: Where it fired. `value` and `baseline` are from then.
        first_step: Where the change that it saw began.
        suspects: Where the change is, such as `{"rank": "3"}`. The likeliest is first.
        cause: The cause of a mismatch, such as `temperature`, if the rollouts show one.
        worst: The sequences with the worst k3 at `step`.
        incident: The id of the first of the alerts that are notified together.
        escalated: It began as a warning, and became critical.
        resolution: Why it ended. `resolved_step` is the step at which it recovered.
        muted_until: A Unix time, as are `fired_at` and `resolved_at`.
        initial: What it showed when it fired. None if an earlier version stored it.
        latest_step: Where it was last judged afresh, if it has been. `latest_value` is from then.
        recurrences: How often it has come back after recovering.
        leads: It is the likeliest cause among its incident's alerts.
        last_good_step: The last step before its incident's trouble began, if there was one.
        checkpoint: The path of the latest checkpoint from before then, saved at `checkpoint_step`.
        imported: It was found in an imported file, so its times are those of the import.
    """

    id: int = 0
    run: str
    role: str
    attempt: int
    rule: str
    metric: str
    severity: Severity
    state: AlertState = "firing"
    step: int
    first_step: int
    value: float | None
    baseline: float | None
    message: str
    suspects: list[dict[str, str]] = []
    worst: list[Outlier] = []
    incident: int = 0
    fired_at: float
    resolved_at: float | None = None
    resolved_step: int | None = None
    resolution: Resolution | None = None
    escalated: bool = False
    acknowledged: bool = False
    muted_until: float | None = None
    initial: FirstReport | None = None
    latest_step: int | None = None
    latest_value: float | None = None
    recurrences: int = 0
    leads: bool = False
    last_good_step: int | None = None
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    cause: str | None = None
    imported: bool = False

    @property
    def severities(self) -> set[Severity]:
        """Every severity that it has had."""
        first = self.initial.severity if self.initial else "warning" if self.escalated else None
        return {
            self.severity,
            first or self.severity,
            "critical" if self.escalated else self.severity,
        }

    @property
    def highest_severity(self) -> Severity:
        return max(self.severities, key=SEVERITIES.index)

    def is_muted(self, now: float) -> bool:
        return self.muted_until is not None and now < self.muted_until


class Notification(msgspec.Struct):
    """An incident begins, changes in a way that matters, or ends.

    Attributes:
        alerts: The likeliest cause comes first, even if it has resolved.
        reason: Why an incident that was already notified is notified again.
        sequence: How many notifications of the incident came before this one.
    """

    incident: int
    run: str
    state: AlertState
    severity: Severity
    at: float
    alerts: list[Alert]
    reason: Reason | None = None
    sequence: int = 0

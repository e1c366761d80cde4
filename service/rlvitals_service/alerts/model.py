"""Alerts and notifications. Both are stored, and sent to clients, by their fields' names."""

from typing import Literal

import msgspec

from rlvitals.outliers import Outlier

Severity = Literal["info", "warning", "critical"]
AlertState = Literal["firing", "resolved"]
Resolution = Literal["recovered", "rollback", "disabled", "unreported"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


class Alert(msgspec.Struct, kw_only=True):
    """One rule firing on one role of a run.

    Attributes:
        step: Where it fired.
        first_step: Where the change that it saw began.
        suspects: Where the change is, such as `{"rank": "3"}`. The likeliest is first.
        worst: The sequences with the worst k3 at `step`.
        incident: The id of the first of the alerts that are notified together.
        escalated: It began as a warning, and became critical.
        resolution: Why it ended. `resolved_step` is the step at which it recovered.
        muted_until: A Unix time, as are `fired_at` and `resolved_at`.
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

    def is_muted(self, now: float) -> bool:
        return self.muted_until is not None and now < self.muted_until


class Notification(msgspec.Struct):
    """An incident begins, turns critical or ends. The same first alert leads it each time."""

    incident: int
    run: str
    state: AlertState
    severity: Severity
    at: float
    alerts: list[Alert]

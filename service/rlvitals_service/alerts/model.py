"""Alerts and notifications, and the alerts' rows in the database."""

from typing import Literal

import msgspec
import sqlalchemy as sa

from rlvitals.detail import Outlier
from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, Upsert, matching

Severity = Literal["info", "warning", "critical"]
AlertState = Literal["firing", "resolved"]
Resolution = Literal["recovered", "rollback", "disabled", "unreported"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


class Alert(msgspec.Struct, kw_only=True):
    """One rule firing on one role of a run.

    Attributes:
        step: Where it fired. `first_step` is where the change that it saw began.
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


_alerts = schema.alerts
_ALL = sa.select(_alerts.c.data).order_by(_alerts.c.id)
_OF_RUN = _ALL.where(matching(_alerts, "run"))
_BY_ID = _ALL.where(matching(_alerts, "id"))
_FIRING = _ALL.where(_alerts.c.firing == sa.true())
_SAVE = Upsert(_alerts)
_decode = msgspec.msgpack.Decoder(Alert).decode


def load(tx: Transaction, run: str | None = None) -> list[Alert]:
    return [_decode(data) for (data,) in tx.rows(_ALL if run is None else _OF_RUN, run=run)]


def firing(tx: Transaction) -> list[Alert]:
    return [_decode(data) for (data,) in tx.rows(_FIRING)]


def get(tx: Transaction, alert_id: int) -> Alert | None:
    data = tx.value(_BY_ID, id=alert_id)
    return None if data is None else _decode(data)


def version(tx: Transaction) -> int:
    """A number that changes whenever an alert does."""
    return tx.counter("alerts")


def save(tx: Transaction, alert: Alert) -> None:
    data = msgspec.msgpack.encode(alert)
    tx.run(_SAVE, id=alert.id, run=alert.run, firing=alert.state == "firing", data=data)
    tx.set_counter("alerts", tx.new_id())

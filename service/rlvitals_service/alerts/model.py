"""An alert, and its rows in the database."""

from typing import Literal

import msgspec
import sqlalchemy as sa

from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, Upsert, matching

Severity = Literal["info", "warning", "critical"]


class Alert(msgspec.Struct):
    """One rule firing on one run. `step` is where it fired. The likeliest suspect is first."""

    id: int
    run: str
    role: str
    attempt: int
    rule: str
    metric: str
    severity: Severity
    state: Literal["firing", "resolved"]
    step: int
    value: float | None
    baseline: float | None
    message: str
    suspects: list[dict[str, str]] = []


_alerts = schema.alerts
_ALL = sa.select(_alerts.c.data).order_by(_alerts.c.id)
_OF_RUN = _ALL.where(matching(_alerts, "run"))
_SAVE = Upsert(_alerts)
_decode = msgspec.msgpack.Decoder(Alert).decode


def load(tx: Transaction, run: str | None = None) -> list[Alert]:
    return [_decode(data) for (data,) in tx.rows(_ALL if run is None else _OF_RUN, run=run)]


def save(tx: Transaction, alert: Alert) -> None:
    data = msgspec.msgpack.encode(alert)
    tx.run(_SAVE, id=alert.id, run=alert.run, firing=alert.state == "firing", data=data)

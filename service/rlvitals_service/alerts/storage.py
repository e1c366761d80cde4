"""The alerts' rows in the database."""

from functools import lru_cache

import msgspec
import sqlalchemy as sa

from rlvitals_service.alerts.model import Alert
from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, Upsert, matching

_alerts = schema.alerts
_ALL = sa.select(_alerts.c.data).order_by(_alerts.c.id)
_OF_RUN = _ALL.where(matching(_alerts, "run"))
_BY_ID = _ALL.where(matching(_alerts, "id"))
_FIRING = _ALL.where(_alerts.c.firing == sa.true())
_FIRING_OF_RUN = _FIRING.where(matching(_alerts, "run"))
_FIRING_OR_AFTER = sa.select(_alerts.c.id, _alerts.c.run).where(
    sa.or_(_alerts.c.firing == sa.true(), _alerts.c.id > sa.bindparam("after"))
)
_SAVE = Upsert(_alerts)
_decode = msgspec.msgpack.Decoder(Alert).decode
# Every commit reads its run's firing alerts, each of which may name thousands of ranks.
_decode_shared = lru_cache(maxsize=16)(_decode)


def load(tx: Transaction, run: str | None = None) -> list[Alert]:
    return [_decode(data) for (data,) in tx.rows(_ALL if run is None else _OF_RUN, run=run)]


def firing(tx: Transaction) -> list[Alert]:
    return [_decode(data) for (data,) in tx.rows(_FIRING)]


def firing_of_run(tx: Transaction, run: str) -> list[Alert]:
    """Callers share these alerts, so they must not change them."""
    return [_decode_shared(data) for (data,) in tx.rows(_FIRING_OF_RUN, run=run)]


def firing_or_after(tx: Transaction, alert_id: int) -> list[tuple[int, str]]:
    """The id and run of each alert that is firing, or is newer than this one."""
    return tx.rows(_FIRING_OR_AFTER, after=alert_id)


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

"""Closing steps as partial when their ranks don't finish in time."""

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.store import schema, streams
from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.database import Database, Transaction, matching

_BATCH = 64

_steps, _senders = schema.steps, schema.senders
_IS_OPEN = sa.text("state = 0")  # Spelt as in the partial index.
_WAITING = (
    sa.select(_steps.c.stream, _steps.c.attempt, sa.func.min(_steps.c.finished_at))
    .where(_IS_OPEN)
    .group_by(_steps.c.stream, _steps.c.attempt)
)
_HEARD_AT = sa.select(sa.func.max(_senders.c.heard_at)).where(
    matching(_senders, "stream", "attempt")
)
_OVERDUE = (
    sa.select(_steps)
    .where(_IS_OPEN, matching(_steps, "stream", "attempt"))
    .where(sa.func.coalesce(_steps.c.finished_at, MAX_INTEGER) <= bindparam("cutoff"))
    .order_by(_steps.c.step)
    .limit(_BATCH)
)


def expire(database: Database, now: float, timeout: float) -> bool:
    """Close some overdue steps. Return whether there were any."""
    with database.read() as tx:
        due = [
            (stream, attempt)
            for stream, attempt, first in tx.rows(_WAITING)
            if (first or MAX_INTEGER) <= _cutoff(tx, stream, attempt, now - timeout)
        ]
    for stream_id, attempt in due:
        with database.write() as tx:
            if stream := streams.get(tx, stream_id):
                cutoff = _cutoff(tx, stream_id, attempt, now - timeout)
                update = StepUpdate(tx, stream, now)
                update.expire(tx.rows(_OVERDUE, stream=stream_id, attempt=attempt, cutoff=cutoff))
                update.apply()
    return bool(due)


def _cutoff(tx: Transaction, stream: int, attempt: int, deadline: float) -> float:
    """Steps first finished by this time are overdue. If every sender is silent, all are."""
    silent = (tx.value(_HEARD_AT, stream=stream, attempt=attempt) or 0.0) <= deadline
    return MAX_INTEGER if silent else deadline

"""Closing steps as partial when their ranks don't finish in time.

A step's timeout starts when its first rank finishes it, so a step may take as long as it likes
while all its ranks are still working. If every sender falls silent, all open steps time out.
"""

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.store import schema, streams
from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.database import Database, Transaction, matching

_STEPS_PER_TURN = 64

_steps, _senders = schema.steps, schema.senders
_ATTEMPTS_WITH_OPEN_STEPS = (
    sa.select(_steps.c.stream, _steps.c.attempt, sa.func.min(_steps.c.finished_at))
    .where(schema.STEP_IS_OPEN)
    .group_by(_steps.c.stream, _steps.c.attempt)
)
_LAST_HEARD_AT = sa.select(sa.func.max(_senders.c.heard_at)).where(
    matching(_senders, "stream", "attempt")
)
_OVERDUE = (
    sa.select(_steps)
    .where(schema.STEP_IS_OPEN, matching(_steps, "stream", "attempt"))
    .where(sa.func.coalesce(_steps.c.finished_at, MAX_INTEGER) <= bindparam("cutoff"))
    .order_by(_steps.c.step)
    .limit(_STEPS_PER_TURN)
)


def expire(database: Database, now: float, timeout: float) -> bool:
    """Close some overdue steps. Return whether there were any."""
    with database.read() as tx:
        due = [
            (stream, attempt)
            for stream, attempt, earliest_finish in tx.rows(_ATTEMPTS_WITH_OPEN_STEPS)
            if (earliest_finish or MAX_INTEGER) <= _cutoff(tx, stream, attempt, now - timeout)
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
    """An open step is overdue if its `finished_at` is at most this.

    A step that no rank has finished is treated as finished at `MAX_INTEGER`. So it is overdue only
    when that is the cutoff: when every sender has been silent since the deadline.
    """
    silent = (tx.value(_LAST_HEARD_AT, stream=stream, attempt=attempt) or 0.0) <= deadline
    return MAX_INTEGER if silent else deadline

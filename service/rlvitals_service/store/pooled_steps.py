"""Reading steps with the pooled values that the log holds for them."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service.steps import State
from rlvitals_service.store import log, schema
from rlvitals_service.store.database import Transaction, if_small, matching
from rlvitals_service.store.records import Step

_steps, _changes = schema.steps, schema.changes
_IN_RANGE = (
    sa.select(_steps)
    .where(matching(_steps, "stream"), _steps.c.step.between(bindparam("first"), bindparam("last")))
    .order_by(_steps.c.step)
)
_COUNTED = _IN_RANGE.where(_steps.c.counted)
_OF_ATTEMPT = _IN_RANGE.where(matching(_steps, "attempt"))
_COUNTED_WITH_VALUES, _OF_ATTEMPT_WITH_VALUES = (
    each.add_columns(if_small(_changes.c.data)).outerjoin(
        _changes, _changes.c.id == _steps.c.change
    )
    for each in (_COUNTED, _OF_ATTEMPT)
)


def scan(
    tx: Transaction, stream: int, first: int, last: int, attempt: int | None = None
) -> Iterator[tuple[Step, bytes | None]]:
    """The steps that count, or else those of `attempt`, in order. An open one has no values."""
    statement = _COUNTED_WITH_VALUES if attempt is None else _OF_ATTEMPT_WITH_VALUES
    for row in tx.scan(statement, stream=stream, first=first, last=last, attempt=attempt):
        step = Step.from_row(row[:-1])
        is_open = step.state == State.OPEN
        yield step, None if is_open else row[-1] or log.data_of(tx, step.change)


def without_values(
    tx: Transaction, stream: int, first: int, last: int, attempt: int | None = None
) -> Iterator[Step]:
    """The same steps as `scan` gives."""
    statement = _COUNTED if attempt is None else _OF_ATTEMPT
    rows = tx.scan(statement, stream=stream, first=first, last=last, attempt=attempt)
    return map(Step.from_row, rows)

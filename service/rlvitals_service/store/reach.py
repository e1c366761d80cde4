"""How far a stream's steps reach, and which steps beyond them a rollback took away."""

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.series import Window

_steps = schema.steps
_STEP = sa.select(_steps.c.step).where(matching(_steps, "stream")).limit(1)
_ENDS = (_STEP.order_by(_steps.c.step), _STEP.order_by(_steps.c.step.desc()))
_COUNTED_ENDS = [end.where(_steps.c.counted) for end in _ENDS]
_ATTEMPT_ENDS = [end.where(matching(_steps, "attempt")) for end in _ENDS]
_ENDS_BETWEEN = [
    end.where(_steps.c.step > bindparam("after"), _steps.c.step <= bindparam("last"))
    for end in _ENDS
]


class StepSpan(msgspec.Struct):
    """The steps from `first` to `last`, both included."""

    first: int
    last: int


def reported(tx: Transaction, window: Window) -> StepSpan | None:
    """The ends of the steps that count, or of the window's attempt, whatever its bounds are."""
    ends = _COUNTED_ENDS if window.attempt is None else _ATTEMPT_ENDS
    first, last = (tx.value(end, **vars(window)) for end in ends)
    return None if first is None else StepSpan(first, last)


def rolled_back(tx: Transaction, window: Window, counted: StepSpan | None) -> StepSpan | None:
    """The window's steps that an earlier attempt reported, and that are yet to be done again."""
    if counted is None or window.attempt is not None:
        return None
    bounds = {"after": max(counted.last, window.first - 1), "last": window.last}
    first, last = (tx.value(end, stream=window.stream, **bounds) for end in _ENDS_BETWEEN)
    return None if first is None else StepSpan(first, last)

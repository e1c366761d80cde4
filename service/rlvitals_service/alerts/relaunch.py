"""Telling from the store whether a step is the work of a later launch than an alert's."""

import sqlalchemy as sa

from rlvitals_service.alerts.watch import Watch
from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.log import Change

_steps = schema.steps
_LATEST_START = sa.select(_steps.c.announced).where(matching(_steps, "stream", "step", "attempt"))


def latest_start(tx: Transaction, change: Change) -> float | None:
    """When the newest of the processes that closed a step began."""
    where = {"stream": change.stream, "step": change.step, "attempt": change.attempt}
    start: float | None = tx.value(_LATEST_START, **where)
    return start


def is_later_launch(tx: Transaction, change: Change, start: float | None, watch: Watch) -> bool:
    """Launches can share an attempt. Then every one of the step's processes must be new.

    Args:
        start: The step's `latest_start`.
    """
    if change.attempt != watch.attempt:
        return change.attempt > watch.attempt
    before = watch.latest_start
    if start is None or before is None or start <= before:
        return False
    senders = streams.senders(tx, change.stream, change.attempt)
    reached = [sender for sender in senders if sender.high_step >= change.step]
    return all(s.began > before or s.is_superseded_at(change.step) for s in reached)

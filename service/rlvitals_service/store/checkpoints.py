"""The checkpoints that a run's trainer has saved.

Whether a rollback has superseded one is worked out when it is read, from the same facts as for its
step. So the answer doesn't depend on the order in which pushes arrived.
"""

from collections.abc import Sequence

import msgspec

from rlvitals import wire
from rlvitals_service.steps import Sender, oldest_live_attempt
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Follower

_MAX_KEPT = 200
_STATE, _KEY = Follower("checkpoints"), "saved"


class SavedCheckpoint(msgspec.Struct):
    """The latest that is known of one path. It is stored by field name.

    Attributes:
        at: When it was saved or deleted, by the sidecar's clock.
        sender: The `number` of the sender that said so, in that `stream` and `attempt`.
    """

    path: str
    step: int
    deleted: bool
    at: float
    stream: int
    attempt: int
    sender: int


def add(
    tx: Transaction,
    stream: streams.Stream,
    sender: Sender,
    checkpoints: Sequence[wire.Checkpoint],
    now: float,
) -> None:
    """A later checkpoint at the same path has overwritten the earlier one, and so replaces it."""
    by_path = {each.path: each for each in _load(tx, stream.run)}
    for new in checkpoints:
        at = now if new.time is None else min(now, new.time + sender.clock_offset)
        if new.path not in by_path or by_path[new.path].at <= at:
            source = stream.id, sender.attempt, sender.number
            by_path[new.path] = SavedCheckpoint(new.path, new.step, new.deleted, at, *source)
    oldest_first = sorted(by_path.values(), key=lambda each: each.at)
    _STATE.save(tx, stream.run, _KEY, oldest_first[-_MAX_KEPT:])


def latest(tx: Transaction, run: str, through_step: int) -> SavedCheckpoint | None:
    """The last checkpoint at or before a step, of those neither deleted nor superseded."""
    candidates = [each for each in _load(tx, run) if each.step <= through_step and not each.deleted]
    candidates.sort(key=lambda each: (each.step, each.at), reverse=True)
    return next((each for each in candidates if _stands(tx, each)), None)


def _load(tx: Transaction, run: str) -> list[SavedCheckpoint]:
    return _STATE.load(tx, run, _KEY, list[SavedCheckpoint]) or []


def _stands(tx: Transaction, checkpoint: SavedCheckpoint) -> bool:
    stream, step = streams.get(tx, checkpoint.stream), checkpoint.step
    if stream is None or checkpoint.attempt < oldest_live_attempt(step, stream.contents.resumes):
        return False
    sender = streams.sender(tx, stream.id, checkpoint.attempt, checkpoint.sender)
    return not sender.is_superseded_at(step)

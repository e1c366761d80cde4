"""Storing uploads, each run's within its budget.

Pushes wait for every write transaction. So what must give way is worked out on a snapshot, and it
is deleted in small transactions before the upload gets one of its own.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import sqlalchemy as sa

from rlvitals import wire
from rlvitals_service.errors import DiskFullError
from rlvitals_service.intake.uploads import CheckedUpload
from rlvitals_service.steps import EVAL_ROLE, Sender, oldest_live_attempt
from rlvitals_service.store import deleting, schema, streams
from rlvitals_service.store.attachments import reading, retention
from rlvitals_service.store.attachments.reading import StoredSample
from rlvitals_service.store.database import Database, Transaction, matching
from rlvitals_service.store.ingest import ingest
from rlvitals_service.store.log import Follower
from rlvitals_service.store.roster import Roster
from rlvitals_service.store.series import Window

MIN_FREE_BYTES = 256 * 2**20
"""The last of a SQLite store's disk is left to statistics."""
_PAUSE_WHEN_FULL_SECONDS = 60.0
_THIN_TO_FRACTION = 0.9  # Leaves room for the next uploads, so that few need a plan.
_BYTES_PER_DELETION = 2 * 2**20
_USED, _USED_KEY = Follower("attachments"), "bytes"  # The sum of a run's samples' sizes.

AlertSteps = Callable[[Transaction, str], Sequence[int]]
"""The steps of a run's alerts, the most important first. The store itself knows no alerts."""

_samples, _responses = schema.samples, schema.responses
_REPEAT = sa.select(_samples.c.id).where(
    matching(_samples, "stream", "step", "attempt", "sender", "digest")
)
_INSERT_SAMPLE, _INSERT_RESPONSE = sa.insert(_samples), sa.insert(_responses)
_DELETE_SAMPLE = sa.delete(_samples).where(matching(_samples, "id"))
_DELETE_RESPONSES = sa.delete(_responses).where(matching(_responses, "stream", "sample"))


class RolloutSaver:
    """Stores uploads. Call `save` from one thread at a time.

    Args:
        budget: The bytes of rollouts to keep for each run.
    """

    def __init__(self, database: Database, budget: int, alert_steps: AlertSteps) -> None:
        self._database, self._budget, self._alert_steps = database, budget, alert_steps
        self._paused_until = float("-inf")

    def _check_disk(self) -> None:
        """Raise `DiskFullError` if the room that is left should go to statistics."""
        file = self._database.file
        is_low = file is not None and shutil.disk_usage(file.parent).free < MIN_FREE_BYTES
        if is_low or self._database.full or time.monotonic() < self._paused_until:
            raise DiskFullError(
                "The database's disk is nearly full, and what is left is kept for statistics. "
                "To store rollouts, free some space there, or run `rlvitals delete RUN`."
            )

    def save(self, upload: CheckedUpload, now: float) -> wire.Reply:
        """Return once the upload is durable, or raise `wire.PushError` or `UnavailableError`."""
        if upload.size > self._budget:
            warning = (
                "Rollouts were dropped, because one upload of them is over the sidecar's budget "
                f"of {self._budget / 1e6:g} MB for a run. Raise its --rollout-budget-mb."
            )
            return wire.Reply(0, 0, warnings=[warning] if self._budget else [])
        self._check_disk()
        try:
            self._make_room(upload)
            with self._database.write(optional=True) as tx:
                return _store(tx, upload, now)
        except DiskFullError:  # Only a write finds this on PostgreSQL, or under a quota.
            self._paused_until = time.monotonic() + _PAUSE_WHEN_FULL_SECONDS
            raise

    def _make_room(self, upload: CheckedUpload) -> None:
        run = upload.sender.push.run
        with self._database.read() as tx:
            if used(tx, run) + upload.size <= self._budget or _is_repeat(tx, upload):
                return
            target = min(int(self._budget * _THIN_TO_FRACTION), self._budget - upload.size)
            surplus = _surplus(tx, run, self._alert_steps(tx, run), target)
        for batch in _batches(surplus):
            with self._database.write(optional=True) as tx:
                _delete(tx, run, batch)


def used(tx: Transaction, run: str) -> int:
    """The bytes of a run's budget that are taken."""
    return _USED.load(tx, run, _USED_KEY, int) or 0


def recount(tx: Transaction, run: str) -> None:
    """Correct `used`, after samples were left out of a copy."""
    windows = [Window(stream.id) for stream in streams.of_run(tx, run)]
    size = sum(sample.size for window in windows for sample in reading.all_samples(tx, window))
    if size != used(tx, run):
        _USED.save(tx, run, _USED_KEY, size)


def _store(tx: Transaction, upload: CheckedUpload, now: float) -> wire.Reply:
    if _is_repeat(tx, upload):
        return wire.Reply(0, len(upload.responses))
    push = upload.sender.push
    if (known := _find_sender(tx, push)) is None:
        if deleting.was_deleted(tx, push):
            return wire.Reply(0, 0)
        # It has pushed nothing yet, so introduce it as a push without records would.
        (outcome,) = ingest(tx, [upload.sender], now)
        if isinstance(outcome, wire.PushError):
            raise outcome
        return _store(tx, upload, now)
    stream, sender = known
    sample = tx.new_id()
    tx.run(
        _INSERT_SAMPLE,
        **_identity(stream, sender, upload),
        id=sample,
        size=upload.size,
        headers=upload.headers,
    )
    rows = [
        {"stream": stream.id, "sample": sample, "position": position, "data": data}
        for position, data in enumerate(upload.responses)
    ]
    tx.run_many(_INSERT_RESPONSE, rows)
    _USED.save(tx, push.run, _USED_KEY, used(tx, push.run) + upload.size)
    return wire.Reply(len(rows), 0, len(rows) * _is_superseded(stream, sender, upload.step))


def _find_sender(tx: Transaction, push: wire.Push) -> tuple[streams.Stream, Sender] | None:
    if (stream := streams.find(tx, push.run, push.role)) is None:
        return None
    sender = Roster(tx, stream.id, [push], stream.heard_at).identify(push)[0].sender
    return (stream, sender) if sender.heard_at else None


def _identity(stream: streams.Stream, sender: Sender, upload: CheckedUpload) -> dict[str, object]:
    """The columns in which a retry is the same as the first try."""
    where = {"stream": stream.id, "step": upload.step, "attempt": sender.attempt}
    return {**where, "sender": sender.number, "digest": upload.digest}


def _is_repeat(tx: Transaction, upload: CheckedUpload) -> bool:
    known = _find_sender(tx, upload.sender.push)
    return known is not None and tx.value(_REPEAT, **_identity(*known, upload)) is not None


def _is_superseded(stream: streams.Stream, sender: Sender, step: int) -> bool:
    if stream.role == EVAL_ROLE:
        return False
    oldest = oldest_live_attempt(step, stream.contents.resumes)
    return sender.attempt < oldest or sender.is_superseded_at(step)


def _surplus(
    tx: Transaction, run: str, alert_steps: Sequence[int], budget: int
) -> list[StoredSample]:
    """The samples to delete, so that the rest fit in `budget`."""
    superseded: list[StoredSample] = []
    by_role: list[list[StoredSample]] = []
    for stream in reading.roles(tx, run):
        by_role.append([])
        for sample in reading.all_samples(tx, Window(stream.id)):
            is_superseded = _is_superseded(stream, sample.sender, sample.step)
            (superseded if is_superseded else by_role[-1]).append(sample)
    # Roles may number their steps differently, so each has a share. The smallest goes first, and
    # leaves what it doesn't need to the others.
    by_role.sort(key=lambda samples: _sizes(samples).total())
    surplus = []
    for index, samples in enumerate([superseded, *by_role]):
        sizes = _sizes(samples)
        if samples is superseded:
            kept = retention.superseded_steps_to_keep(sizes, alert_steps, budget)
        else:
            roles_left = len(by_role) + 1 - index
            kept = retention.steps_to_keep(sizes, alert_steps, budget // roles_left)
        budget -= sum(sizes[step] for step in kept)
        surplus += [sample for sample in samples if sample.step not in kept]
    return surplus


def _sizes(samples: Iterable[StoredSample]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for sample in samples:
        sizes[sample.step] += sample.size
    return sizes


def _batches(samples: Iterable[StoredSample]) -> Iterator[list[StoredSample]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += sample.size
        if size >= _BYTES_PER_DELETION:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _delete(tx: Transaction, run: str, samples: Iterable[StoredSample]) -> None:
    live = {stream.id for stream in streams.of_run(tx, run)}  # It may have been deleted since.
    freed = 0
    for sample in samples:
        if sample.stream in live and tx.run(_DELETE_SAMPLE, id=sample.id):
            tx.run(_DELETE_RESPONSES, stream=sample.stream, sample=sample.id)
            freed += sample.size
    if freed:
        _USED.save(tx, run, _USED_KEY, used(tx, run) - freed)

"""Applying the rules of `steps` to the database: closing, amending and superseding steps.

The table `steps` has a row for each step of each attempt. Two things about a row are decided apart:

- Whether it is *counted*. Of the attempts that reported a step, at most one is.
- Its *state*: open, partial or complete. A row that is not counted still closes, so that its
  attempt can be read later.

Whatever changes a closed step is written to the `log` in the same transaction.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service import steps as rules
from rlvitals_service.intake import codec
from rlvitals_service.steps import EVAL_ROLE, Sender, State
from rlvitals_service.store import blocks, records, schema, streams, totals
from rlvitals_service.store.database import Row, Statement, Transaction, Upsert, matching
from rlvitals_service.store.log import Kind
from rlvitals_service.store.records import Step, StoredRecord

_steps = schema.steps
_IN_RANGE = _steps.c.step.between(bindparam("first"), bindparam("last"))
_OF_ANY_ATTEMPT = sa.select(_steps).where(matching(_steps, "stream"), _IN_RANGE)
_OF_ONE_ATTEMPT = _OF_ANY_ATTEMPT.where(matching(_steps, "attempt"))
_INCOMPLETE = _OF_ONE_ATTEMPT.where(schema.STEP_IS_INCOMPLETE)
_UNCOUNTED_FROM_ATTEMPT = _OF_ANY_ATTEMPT.where(
    ~_steps.c.counted, _steps.c.attempt >= bindparam("attempt")
)
_COUNT_UNCOUNTED = sa.select(sa.func.count()).where(
    matching(_steps, "stream", "attempt"), ~_steps.c.counted
)
_SUPERSEDE = (
    sa.update(_steps)
    .where(_steps.c.stream == bindparam("stream_id"), _IN_RANGE)
    .where(_steps.c.counted, _steps.c.attempt < bindparam("new_attempt"))
    .values(counted=sa.false(), announced=sa.null())
)
_LATEST_CLOSED_BEFORE = (
    sa.select(_steps.c.step, schema.changes.c.data)
    .join_from(_steps, schema.changes, schema.changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream"), _steps.c.step < bindparam("before"))
    .where(_steps.c.counted, _steps.c.announced.is_not(None))
    .order_by(_steps.c.step.desc())
    .limit(1)
)
_SAVE_STEP = Upsert(_steps)
_INSERT_RECORD = sa.insert(schema.records)
_INSERT_CHANGE = sa.insert(schema.changes)

StepKey = tuple[int, int]
"""A step's number and its attempt."""


class StepUpdate:
    """All that one transaction does to one stream's steps.

    Collect the causes with `add` and `expire`, then call `apply` once.
    """

    def __init__(self, tx: Transaction, stream: streams.Stream, now: float) -> None:
        self.stream = stream
        self.now = now
        self._tx = tx
        self._resumes = stream.contents.resumes
        self._senders_of_attempt = streams.sender_cache(tx, stream.id)

        # What `add` and `expire` collect.
        self._new_records: list[StoredRecord] = []  # In order of id, which is fastest to insert.
        self._new_records_by_step: defaultdict[StepKey, list[StoredRecord]] = defaultdict(list)
        self._progress: set[tuple[int, int, int]] = set()  # See `add`: attempt, before, after.
        self._resumed_attempts: set[int] = set()
        self._timed_out: set[StepKey] = set()

        # What `apply` works out.
        self._steps: dict[StepKey, Step] = {}  # Every row that may change. All are saved.
        self._created: set[StepKey] = set()
        self._displaced_senders: dict[StepKey, set[int]] = {}
        self._log_rows: list[dict[str, Any]] = []
        self._withdrawn_steps: list[int] = []

    def add(
        self, attempt: int, new: list[StoredRecord], finished_before: int, finished_after: int
    ) -> None:
        """Take a push's new records, and its sender's `finished_through` before and after them."""
        resume_step = self._resumes.setdefault(attempt, None)
        self._new_records += new
        for record in new:
            self._new_records_by_step[record.step, attempt].append(record)
            if record.last and (resume_step is None or record.step < resume_step):
                resume_step = self._resumes[attempt] = record.step
                self._resumed_attempts.add(attempt)
        if finished_before != finished_after:
            self._progress.add((attempt, finished_before, finished_after))

    def expire(self, rows: Iterable[Row]) -> None:
        """Take the rows of open steps that have waited long enough for their ranks."""
        self._timed_out.update((step.step, step.attempt) for step in self._track(rows))

    def apply(self) -> None:
        """Work out what happens to each affected step, and write it all."""
        contested = self._supersede_earlier_attempts()
        self._load_affected_steps()
        self._choose_counted_attempts(contested | {number for number, _ in self._created})
        for key in sorted(self._steps):
            self._update_step(self._steps[key])
        self._save()

    def is_superseded(self, record: StoredRecord) -> bool:
        """After `apply`: whether a new record doesn't count, because a later launch redid it."""
        key = (record.step, record.attempt)
        if record.sender in self._displaced_senders.get(key, ()):
            return True
        if self._steps[key].counted:
            return False
        oldest = rules.oldest_live_attempt(record.step, self._resumes)
        return self.stream.role == EVAL_ROLE or record.attempt < oldest

    def count_steps_never_taken_over(self, attempt: int) -> int:
        """After `apply`: how many of an attempt's steps don't count because it never resumed.

        An attempt takes over from earlier ones by marking a record `last`. When one closes without
        having done so, its sender is told.
        """
        if len(self._resumes) == 1 or self._resumes[attempt] is not None:
            return 0
        return int(self._tx.value(_COUNT_UNCOUNTED, stream=self.stream.id, attempt=attempt))

    def _supersede_earlier_attempts(self) -> set[int]:
        """Roll back to where each attempt resumed. Return the steps that may now count instead."""
        contested: set[int] = set()
        if self.stream.role == EVAL_ROLE or len(self._resumes) == 1:
            return contested
        tx, stream = self._tx, self.stream
        for attempt in sorted(self._resumed_attempts):
            resume_step = self._resumes[attempt] or 0
            onwards = {"first": resume_step, "last": MAX_INTEGER}
            if tx.run(_SUPERSEDE, stream_id=stream.id, new_attempt=attempt, **onwards):
                blocks.invalidate(tx, stream, resume_step, MAX_INTEGER)
                self._withdraw(Kind.ROLLBACK, resume_step, attempt)
            rows = tx.rows(_UNCOUNTED_FROM_ATTEMPT, stream=stream.id, attempt=attempt, **onwards)
            contested.update(Step.from_row(row).step for row in rows)
        return contested

    def _load_affected_steps(self) -> None:
        """Load the steps that a sender's progress passed, and load or create those with records."""
        for attempt, before, after in self._progress:
            if after > before:
                self._load(_INCOMPLETE, before + 1, after, attempt)
            else:
                # A sender's first `last` can take back steps that it seemed to finish by moving on.
                self._load(_OF_ONE_ATTEMPT, after + 1, before, attempt)
        unloaded = self._new_records_by_step.keys() - self._steps.keys()
        for attempt in {attempt for _, attempt in unloaded}:
            numbers = [number for number, its_attempt in unloaded if its_attempt == attempt]
            for first, last in _consecutive_ranges(numbers):
                self._load(_OF_ONE_ATTEMPT, first, last, attempt)
        self._created = unloaded - self._steps.keys()
        for key in self._created:
            self._steps[key] = Step(self.stream.id, *key)

    def _choose_counted_attempts(self, numbers: set[int]) -> None:
        """Decide which attempt counts at each of these steps."""
        if len(self._resumes) == 1:  # The only attempt has no rivals to load.
            for key in self._created:
                self._steps[key].counted = True
            return
        for first, last in _consecutive_ranges(numbers):
            self._load(_OF_ANY_ATTEMPT, first, last)
        contested = sorted(key for key in self._steps if key[0] in numbers)
        for number, keys in groupby(contested, key=lambda key: key[0]):
            rivals = {attempt: self._steps[number, attempt] for _, attempt in keys}
            winner = rules.counted_attempt(self.stream.role, number, rivals, self._resumes)
            for attempt, step in rivals.items():
                if step.counted != (attempt == winner):
                    step.counted = attempt == winner
                    blocks.invalidate(self._tx, self.stream, number, number)
                if not step.counted and step.announced is not None:
                    step.announced = None
                    self._withdraw(Kind.REPLACED, number, winner or attempt)

    def _update_step(self, step: Step) -> None:
        """Give a step its new records and its new state. If it is closed and changed, log it."""
        key = (step.step, step.attempt)
        new = self._new_records_by_step.get(key, [])
        state_before = step.state
        counted = self._add_reporters(step, new)
        self._update_state(step, counted)

        changed = bool(new) or step.state != state_before
        if changed and step.counted:
            blocks.invalidate(self._tx, self.stream, step.step, step.step)
        # A step that closed while it was not counted is news to followers once it counts.
        unannounced = step.counted and step.announced is None
        if step.state != State.OPEN and (changed or unannounced):
            stored = [] if key in self._created else records.of_step(self._tx, step)
            self._pool_and_log(step, counted, stored + new)

    def _add_reporters(self, step: Step, new: Sequence[StoredRecord]) -> list[Sender]:
        """Note who sent a step's new records, and return the senders that now count at it."""
        senders = self._senders_of_attempt(step.attempt)
        reporters_before = step.reporters
        for record in new:
            step.reporters |= 1 << record.sender
        counted = rules.counted_senders(senders, step.reporters)
        if len(counted) < step.reporters.bit_count():  # Some process has been displaced.
            numbers = {sender.number for sender in counted}
            displaced = {record.sender for record in new} - numbers
            self._displaced_senders[step.step, step.attempt] = displaced
            counted_before = rules.counted_senders(senders, reporters_before)
            if any(sender.number not in numbers for sender in counted_before):
                step.reopen()  # A new process is redoing it.
        return counted

    def _update_state(self, step: Step, counted: Sequence[Sender]) -> None:
        finished = rules.finished_ranks(step.step, self._senders_of_attempt(step.attempt), counted)
        if finished == counted[0].world_size:
            step.state = State.COMPLETE
        elif (step.step, step.attempt) in self._timed_out:
            step.state = State.PARTIAL
        elif step.state == State.COMPLETE:
            step.reopen()  # A rank that seemed to have finished it has not.
        if finished and step.finished_at is None:
            step.finished_at = self.now  # The other ranks' timeout starts here.

    def _pool_and_log(
        self, step: Step, counted: Sequence[Sender], received: list[StoredRecord]
    ) -> None:
        """Pool a closed step's counted records, and pass the result to the totals and the log."""
        parts = [record for _, record in records.sent_by(received, counted)]
        readings = records.pooled(parts)

        # The running sums never go back, so they take every record once, counted or not.
        untallied = [record for record in received if record.id > step.tallied]
        same_records = len(untallied) == len(parts) == len(received)
        self._totals.add((readings if same_records else records.pooled(untallied)).stats)
        step.tallied = max(record.id for record in received)

        # If compaction has already passed this step, it must come back for the new records.
        self.stream.compacted_through = min(self.stream.compacted_through, step.step - 1)
        kind = Kind.UNCOUNTED
        if step.counted:
            kind = self._announce(step, counted)
            self._totals.set_latest(step.step, readings.stats)
            self.stream.unpacked += 1
            self.stream.uncompacted += 1
        data = parts[0].data if len(parts) == 1 else codec.encode(readings)
        time = max(record.time for record in parts)
        step.change = self._log(kind, step.step, step.attempt, step.state, time, data)

    def _announce(self, step: Step, counted: Sequence[Sender]) -> Kind:
        """Decide whether followers should take a counted step as newly closed, or as amended."""
        starts = [sender.started for sender in counted]
        if step.announced is not None:
            if min(starts) <= step.announced:
                return Kind.AMENDED
            # Every sender is newer than those that first closed the step. So the job was
            # relaunched without a new attempt number, and has redone it.
            kind = Kind.REPLACED if self.stream.role == EVAL_ROLE else Kind.ROLLBACK
            self._withdraw(kind, step.step, step.attempt)
        step.announced = max(starts)
        return Kind.CLOSED

    def _withdraw(self, kind: Kind, step: int, attempt: int) -> None:
        """Log that a step no longer counts. After a `ROLLBACK`, neither does any later one."""
        self._totals.withdraw(step, MAX_INTEGER if kind is Kind.ROLLBACK else step)
        self._withdrawn_steps.append(step)
        self._log(kind, step, attempt, State.OPEN, self.now, None)

    def _log(
        self, kind: Kind, step: int, attempt: int, state: int, time: float, data: bytes | None
    ) -> int:
        """Add an entry to the log, and return its id. `log.Change` describes the fields."""
        change_id = self._tx.new_id()
        self._log_rows.append(
            {
                "id": change_id,
                "stream": self.stream.id,
                "step": step,
                "attempt": attempt,
                "kind": kind.value,
                "state": int(state),
                "at": self.now,
                "time": time,
                "data": data,
            }
        )
        return change_id

    def _save(self) -> None:
        tx, stream = self._tx, self.stream
        tx.run_many(_INSERT_RECORD, [record.to_row() for record in self._new_records])
        tx.run_many(_SAVE_STEP, [step.to_row() for step in self._steps.values()])
        tx.run_many(_INSERT_CHANGE, self._log_rows)
        if self._withdrawn_steps:
            # The latest means fall back to the last step that still counts.
            before = min(self._withdrawn_steps)
            for step, data in tx.rows(_LATEST_CLOSED_BEFORE, stream=stream.id, before=before):
                self._totals.set_latest(step, codec.decode(data).stats)
        if self._log_rows:
            totals.save(tx, stream.id, self._totals)
        streams.save(tx, stream)

    @cached_property
    def _totals(self) -> totals.Totals:
        """Loaded on first use, because most pushes close no step."""
        return totals.load(self._tx, self.stream.id)

    def _load(self, query: Statement, first: int, last: int, attempt: int | None = None) -> None:
        rows = self._tx.rows(query, stream=self.stream.id, first=first, last=last, attempt=attempt)
        self._track(rows)

    def _track(self, rows: Iterable[Row]) -> list[Step]:
        """Add rows to the steps that may change. One that is there already keeps its changes."""
        loaded = map(Step.from_row, rows)
        return [self._steps.setdefault((step.step, step.attempt), step) for step in loaded]


def _consecutive_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each unbroken range: 1, 2, 3 and 7 give (1, 3) and (7, 7)."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(numbers):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return ranges

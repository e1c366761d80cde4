"""Applying the rules of `steps` to the database: closing, amending and superseding steps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service import steps as rules
from rlvitals_service.steps import EVAL_ROLE, Sender, State
from rlvitals_service.store import blocks, codec, records, schema, streams, totals
from rlvitals_service.store.database import Row, Transaction, Upsert, matching
from rlvitals_service.store.log import Kind
from rlvitals_service.store.records import Record, Step

_steps = schema.steps
_IN_RANGE = _steps.c.step.between(bindparam("first"), bindparam("last"))
_ANY_ATTEMPT = sa.select(_steps).where(matching(_steps, "stream"), _IN_RANGE)
_ONE_ATTEMPT = _ANY_ATTEMPT.where(matching(_steps, "attempt"))
_INCOMPLETE = _ONE_ATTEMPT.where(sa.text("state < 2"))  # Spelt as in the partial index.
_UNCOUNTED_SINCE = _ANY_ATTEMPT.where(~_steps.c.counted, _steps.c.attempt >= bindparam("attempt"))
_COUNT_UNCOUNTED = sa.select(sa.func.count()).where(
    matching(_steps, "stream", "attempt"), ~_steps.c.counted
)
_SUPERSEDE = (
    sa.update(_steps)
    .where(_steps.c.stream == bindparam("id"), _IN_RANGE)
    .where(_steps.c.counted, _steps.c.attempt < bindparam("by"))
    .values(counted=sa.false(), announced=sa.null())
)
_LATEST_BEFORE = (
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

Key = tuple[int, int]  # A step and an attempt.


class StepUpdate:
    """All that one transaction does to one stream's steps. Collect with `add`, then `apply`."""

    def __init__(self, tx: Transaction, stream: streams.Stream, now: float) -> None:
        self.stream = stream
        self.now = now
        self._tx = tx
        self._arrived: defaultdict[Key, list[Record]] = defaultdict(list)
        self._in_order: list[Record] = []  # By id, in which a table only grows at its end.
        self._moves: set[tuple[int, int, int]] = set()
        self._resumed: set[int] = set()
        self._steps: dict[Key, Step] = {}
        self._created: set[Key] = set()
        self._expired: set[Key] = set()
        self._displaced: dict[Key, set[int]] = {}
        self._senders_of = streams.sender_cache(tx, stream.id)
        self._changes: list[dict[str, Any]] = []
        self._withdrawn: list[int] = []

    def add(self, attempt: int, arrived: list[Record], before: int, after: int) -> None:
        """Take a sender's new records, and the move of its finished step that they caused."""
        resumes = self.stream.contents.resumes
        start = resumes.setdefault(attempt, None)
        self._in_order += arrived
        for record in arrived:
            self._arrived[record.step, attempt].append(record)
            if record.last and (start is None or record.step < start):
                start = resumes[attempt] = record.step
                self._resumed.add(attempt)
        if before != after:
            self._moves.add((attempt, before, after))

    def expire(self, rows: Iterable[Row]) -> None:
        """Take open steps that have waited long enough for their ranks."""
        self._expired.update((step.step, step.attempt) for step in self._keep(rows))

    def apply(self) -> None:
        tx, stream = self._tx, self.stream
        contested = self._roll_back()
        self._load()
        self._choose_attempts(contested | {step for step, _ in self._created})
        for key in sorted(self._steps):
            self._settle(self._steps[key])
        tx.run_many(_INSERT_RECORD, [record.to_row() for record in self._in_order])
        tx.run_many(_SAVE_STEP, [step.to_row() for step in self._steps.values()])
        if self._changes:
            tx.run_many(_INSERT_CHANGE, self._changes)
            if self._withdrawn:
                for step, data in tx.rows(
                    _LATEST_BEFORE, stream=stream.id, before=min(self._withdrawn)
                ):
                    self._totals.show(step, codec.decode(data).stats)
            totals.save(tx, stream.id, self._totals)
        streams.save(tx, stream)

    def is_superseded(self, record: Record) -> bool:
        """Whether a later launch has redone the step of a record that was just applied."""
        key = (record.step, record.attempt)
        if record.sender in self._displaced.get(key, ()):
            return True
        if self._steps[key].counted:
            return False
        oldest = rules.oldest_live_attempt(record.step, self.stream.contents.resumes)
        return self.stream.role == EVAL_ROLE or record.attempt < oldest

    def never_counted(self, attempt: int) -> int:
        """The steps that an attempt can't take from earlier ones, because it marked none `last`."""
        resumes = self.stream.contents.resumes
        if len(resumes) == 1 or resumes[attempt] is not None:
            return 0
        return int(self._tx.value(_COUNT_UNCOUNTED, stream=self.stream.id, attempt=attempt))

    @cached_property
    def _totals(self) -> totals.Totals:
        return totals.load(self._tx, self.stream.id)

    def _roll_back(self) -> set[int]:
        """Supersede earlier attempts. Return the steps that a later attempt may now take over."""
        contested: set[int] = set()
        resumes = self.stream.contents.resumes
        if self.stream.role == EVAL_ROLE or len(resumes) == 1:
            return contested
        for attempt in sorted(self._resumed):
            first = resumes[attempt] or 0
            span = {"first": first, "last": MAX_INTEGER}
            if self._tx.run(_SUPERSEDE, id=self.stream.id, by=attempt, **span):
                blocks.invalidate(self._tx, self.stream, first, MAX_INTEGER)
                self._withdraw(Kind.ROLLBACK, first, attempt)
            rows = self._tx.rows(_UNCOUNTED_SINCE, stream=self.stream.id, attempt=attempt, **span)
            contested.update(Step.from_row(row).step for row in rows)
        return contested

    def _load(self) -> None:
        """Load or create every step that has a new record, or that a sender's move passed."""
        for attempt, before, after in self._moves:
            # A first `last` can take back steps that the sender seemed to finish by moving on.
            statement = _INCOMPLETE if after > before else _ONE_ATTEMPT
            self._fetch(statement, min(before, after) + 1, max(before, after), attempt)
        for attempt in {attempt for _, attempt in self._arrived}:
            wanted = [s for s, a in self._arrived.keys() - self._steps.keys() if a == attempt]
            for first, last in _consecutive(wanted):
                self._fetch(_ONE_ATTEMPT, first, last, attempt)
        for key in self._arrived.keys() - self._steps.keys():
            self._steps[key] = Step(self.stream.id, *key)
            self._created.add(key)

    def _choose_attempts(self, numbers: set[int]) -> None:
        """Decide which attempt counts at each of these steps."""
        resumes = self.stream.contents.resumes
        if len(resumes) == 1:
            for key in self._created:
                self._steps[key].counted = True
            return
        for first, last in _consecutive(numbers):
            self._fetch(_ANY_ATTEMPT, first, last)
        contested = sorted(key for key in self._steps if key[0] in numbers)
        for number, keys in groupby(contested, key=lambda key: key[0]):
            rivals = {attempt: self._steps[number, attempt] for _, attempt in keys}
            winner = rules.counted_attempt(self.stream.role, number, rivals, resumes)
            for attempt, step in rivals.items():
                if step.counted != (attempt == winner):
                    step.counted = attempt == winner
                    blocks.invalidate(self._tx, self.stream, number, number)
                if not step.counted and step.announced is not None:
                    step.announced = None
                    self._withdraw(Kind.REPLACED, number, winner or attempt)

    def _settle(self, step: Step) -> None:
        key = (step.step, step.attempt)
        senders = self._senders_of(step.attempt)
        arrived = self._arrived.get(key, [])
        before, earlier = step.state, step.reporters
        for record in arrived:
            step.reporters |= 1 << record.sender
        counted = rules.counted_senders(senders, step.reporters)

        if len(counted) < step.reporters.bit_count():
            numbers = {sender.number for sender in counted}
            self._displaced[key] = {record.sender for record in arrived} - numbers
            if any(s.number not in numbers for s in rules.counted_senders(senders, earlier)):
                step.state, step.finished_at = State.OPEN, None  # A new process is redoing it.
        finished = rules.finished_ranks(step.step, senders, counted)
        if finished == counted[0].world_size:
            step.state = State.COMPLETE
        elif key in self._expired:
            step.state = State.PARTIAL
        elif step.state == State.COMPLETE:
            step.state, step.finished_at = State.OPEN, None
        if finished and step.finished_at is None:
            step.finished_at = self.now

        changed = bool(arrived) or step.state != before
        if changed and step.counted:
            blocks.invalidate(self._tx, self.stream, step.step, step.step)
        if step.state != State.OPEN and (changed or (step.counted and step.announced is None)):
            stored = [] if key in self._created else records.of_step(self._tx, step)
            self._close(step, counted, stored + arrived)

    def _close(self, step: Step, counted: Sequence[Sender], received: list[Record]) -> None:
        parts = [record for _, record in records.sent_by(received, counted)]
        readings = records.pooled(parts)
        untallied = [record for record in received if record.id > step.tallied]
        same = len(untallied) == len(parts) == len(received)
        self._totals.add((readings if same else records.pooled(untallied)).stats)
        step.tallied = max([record.id for record in received])

        self.stream.compacted_through = min(self.stream.compacted_through, step.step - 1)
        kind = Kind.UNCOUNTED
        if step.counted:
            starts = [sender.started for sender in counted]
            if step.announced is not None and min(starts) > step.announced:
                # Senders that share no attempt have all redone this step.
                undo = Kind.REPLACED if self.stream.role == EVAL_ROLE else Kind.ROLLBACK
                self._withdraw(undo, step.step, step.attempt)
                step.announced = None
            kind = Kind.AMENDED
            if step.announced is None:
                kind, step.announced = Kind.CLOSED, max(starts)
            self._totals.show(step.step, readings.stats)
            self.stream.unpacked += 1
            self.stream.uncompacted += 1
        data = parts[0].data if len(parts) == 1 else codec.encode(readings)
        time = max([record.time for record in parts])
        step.change = self._log(kind, step.step, step.attempt, step.state, time, data)

    def _withdraw(self, kind: Kind, step: int, attempt: int) -> None:
        self._totals.withdraw(step, MAX_INTEGER if kind is Kind.ROLLBACK else step)
        self._withdrawn.append(step)
        self._log(kind, step, attempt, State.OPEN, self.now, None)

    def _log(
        self, kind: Kind, step: int, attempt: int, state: int, time: float, data: bytes | None
    ) -> int:
        change_id = self._tx.new_id()
        self._changes.append(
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

    def _fetch(self, statement: Any, first: int, last: int, attempt: int | None = None) -> None:
        self._keep(
            self._tx.rows(statement, stream=self.stream.id, first=first, last=last, attempt=attempt)
        )

    def _keep(self, rows: Iterable[Row]) -> list[Step]:
        loaded = map(Step.from_row, rows)
        return [self._steps.setdefault((step.step, step.attempt), step) for step in loaded]


def _consecutive(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each unbroken stretch."""
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        first = spans.pop()[0] if spans and spans[-1][1] == number - 1 else number
        spans.append((first, number))
    return spans

"""Applying the rules of `steps` and `launches`: closing, amending and superseding steps.

The table `steps` has a row for each step of each attempt. Two things about a row are decided apart:

- Whether it is *counted*. Of the attempts that reported a step, at most one is.
- Its *state*: open, partial or complete. A row that is not counted still closes, so that its
  attempt can be read later.

Whatever changes a closed step is written to the `log` in the same transaction.
"""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from itertools import groupby

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service import notices
from rlvitals_service import steps as rules
from rlvitals_service.steps import EVAL_ROLE, Sender, State, StepRange
from rlvitals_service.store import blocks, records, schema, sender_cache, streams
from rlvitals_service.store.changed_senders import ChangedSenders, merged_ranges, replaced
from rlvitals_service.store.database import Row, Statement, Transaction, Upsert, matching
from rlvitals_service.store.headcount import Headcount
from rlvitals_service.store.log import Kind
from rlvitals_service.store.log_writer import LogWriter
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
_SAVE_STEP = Upsert(_steps)
_INSERT_RECORD = sa.insert(schema.records)
_REASSIGN = (
    sa.update(schema.records)
    .where(schema.records.c.id == bindparam("record"))
    .values(sender=bindparam("new_sender"))
)

_FEW_SENDERS = 16
"""Up to this many, a late record has its step pooled again, and the log keeps every entry.

Its sums then do not depend on the order in which records arrive, even in their last digit, and its
alerts do not depend on how far behind the rules are.
"""

StepKey = tuple[int, int]
"""A step's number and its attempt."""


class StepUpdate:
    """All that one transaction does to one stream's steps.

    Collect the causes with `watch`, `add`, `reassign` and `expire`, then call `apply` once.
    """

    def __init__(self, tx: Transaction, stream: streams.Stream, now: float) -> None:
        self.stream = stream
        self.now = now
        self.known_senders = sender_cache.take(stream)
        self._tx = tx
        self._resumes = stream.contents.resumes

        # What is collected.
        self._senders_before: defaultdict[int, dict[int, Sender]] = defaultdict(dict)  # By attempt.
        self._senders_after: dict[tuple[int, int], Sender] = {}  # By attempt and number.
        self._new_records: list[StoredRecord] = []  # In order of id, which is fastest to insert.
        self._new_records_by_step: defaultdict[StepKey, list[StoredRecord]] = defaultdict(list)
        self._reassigned: defaultdict[StepKey, int] = defaultdict(int)  # A bit for each new owner.
        self._resumed_attempts: set[int] = set()
        self._timed_out: set[StepKey] = set()

        # What `apply` works out.
        self._senders: dict[int, ChangedSenders] = {}  # By attempt.
        self._steps: dict[StepKey, Step] = {}  # Every row that may change. All are saved.
        self._created: set[StepKey] = set()
        self._counted: dict[StepKey, int] = {}  # A bit for each sender.
        self._recounted: set[StepKey] = set()  # Where earlier records count differently.
        self._contested: set[int] = set()  # The steps at which another attempt may now count.
        self._notices: dict[int, str] = {}  # By attempt.
        self._log = LogWriter(tx, stream, now)

    def watch(self, sender: Sender) -> None:
        """Note how a sender stands, before a push changes it."""
        self._resumes.setdefault(sender.attempt, None)
        self._senders_before[sender.attempt].setdefault(sender.number, copy(sender))
        self._senders_after[sender.attempt, sender.number] = sender

    def add(self, record: StoredRecord) -> None:
        self._new_records.append(record)
        self._new_records_by_step[record.step, record.attempt].append(record)
        resume_step = self._resumes[record.attempt]
        if record.last and (resume_step is None or record.step < resume_step):
            self._resumes[record.attempt] = record.step
            self._resumed_attempts.add(record.attempt)

    def records_of(self, step: int, attempt: int) -> list[StoredRecord]:
        """Before `apply`: a step's records, both stored and new."""
        stored = records.of_step(self._tx, Step(self.stream.id, step, attempt))
        return stored + self._new_records_by_step.get((step, attempt), [])

    def reassign(self, old: Sender, new: Sender, steps: Iterable[int], after_id: int) -> None:
        """Give `new` the records of these steps that `old` sent after the record `after_id`."""
        for step in steps:
            for record in self.records_of(step, old.attempt):
                if record.sender == old.number and record.id > after_id:
                    record.sender = new.number
                    self._tx.run(_REASSIGN, record=record.id, new_sender=new.number)
                    self._reassigned[step, old.attempt] |= 1 << new.number
                    self._recounted.add((step, old.attempt))

    def expire(self, rows: Iterable[Row]) -> None:
        """Take the rows of open steps that have waited long enough for their ranks."""
        self._timed_out.update((step.step, step.attempt) for step in self._track(rows))

    def apply(self) -> None:
        """Work out what happens to each affected step, and write it all."""
        self._supersede_earlier_attempts()
        self._load_affected_steps()
        self._supersede_earlier_processes()
        self._choose_counted_attempts(self._contested | {number for number, _ in self._created})
        for key in sorted(self._steps):
            self._update_step(self._steps[key])
        self._save()

    def is_superseded(self, record: StoredRecord) -> bool:
        """After `apply`: whether a new record doesn't count, because a later launch redid it."""
        step = self._steps[record.step, record.attempt]
        headcount = self._senders_of(record.attempt).headcount
        if headcount.has_relaunch:
            sender = headcount.senders[record.sender]
            if sender.is_superseded_at(step.step):
                return True
            if not self._counted_senders(step) >> sender.number & 1:
                return (sender.resume_step or 0) <= step.step
        if step.counted:
            return False
        oldest = rules.oldest_live_attempt(record.step, self._resumes)
        return self.stream.role == EVAL_ROLE or record.attempt < oldest

    def warnings_for(self, sender: Sender) -> list[str]:
        """After `apply`: what the user of a sender that pushed should be told."""
        found = [self._notices[sender.attempt]] if sender.attempt in self._notices else []
        if sender.gaps and not self._senders_before[sender.attempt][sender.number].gaps:
            found.append(notices.lost_records(self.stream.run, sender))
        return found

    def count_steps_never_taken_over(self, attempt: int) -> int:
        """After `apply`: how many of an attempt's steps don't count because it never resumed.

        An attempt takes over from earlier ones by marking a record `last`. When one closes without
        having done so, its sender is told.
        """
        if len(self._resumes) == 1 or self._resumes[attempt] is not None:
            return 0
        return int(self._tx.value(_COUNT_UNCOUNTED, stream=self.stream.id, attempt=attempt))

    def _supersede_earlier_attempts(self) -> None:
        """Roll back to where each attempt resumed."""
        if self.stream.role == EVAL_ROLE or len(self._resumes) == 1:
            return
        tx, stream = self._tx, self.stream
        for attempt in sorted(self._resumed_attempts):
            resume_step = self._resumes[attempt] or 0
            onwards = {"first": resume_step, "last": MAX_INTEGER}
            if tx.run(_SUPERSEDE, stream_id=stream.id, new_attempt=attempt, **onwards):
                blocks.invalidate(tx, stream, resume_step, MAX_INTEGER)
                self._log.withdraw(Kind.ROLLBACK, resume_step, attempt)
                self._notice_reused_name(attempt)
            rows = tx.rows(_UNCOUNTED_FROM_ATTEMPT, stream=stream.id, attempt=attempt, **onwards)
            self._contested.update(Step.from_row(row).step for row in rows)

    def _notice_reused_name(self, attempt: int) -> None:
        """Warn an attempt that has started from the beginning of a run that had finished."""
        earlier = {a: step for a, step in self._resumes.items() if a < attempt and step is not None}
        if earlier and (self._resumes[attempt] or 0) <= min(earlier.values()) + 1:
            senders = streams.senders(self._tx, self.stream.id, max(earlier))
            working = [sender for sender in senders if sender.has_records]
            if notice := notices.reused_name(self.stream.run, self.stream.role, working, attempt):
                self._notices[attempt] = notice

    def _load_affected_steps(self) -> None:
        """Load the steps that a sender's change reaches, and load or create those with records."""
        for attempt in list(self._senders_before):
            senders = self._senders_of(attempt)
            self._load(_INCOMPLETE, senders.passed, attempt)
            self._load(_OF_ONE_ATTEMPT, senders.disturbed, attempt)
        unloaded = (self._new_records_by_step.keys() | self._reassigned) - self._steps.keys()
        for attempt in {attempt for _, attempt in unloaded}:
            ranges = [(number, number) for number, its in unloaded if its == attempt]
            self._load(_OF_ONE_ATTEMPT, ranges, attempt)
        self._created = unloaded - self._steps.keys()
        for key in self._created:
            self._steps[key] = Step(self.stream.id, *key)

    def _supersede_earlier_processes(self) -> None:
        """Give the steps their new reporters, and roll back to where a new process took over."""
        rolled_back: dict[int, int] = {}  # The lowest step, by attempt.
        for key in sorted(self._steps):
            step, senders = self._steps[key], self._senders_of(key[1])
            reporters_before = step.reporters
            step.reporters |= self._reassigned.get(key, 0)
            for record in self._new_records_by_step.get(key, ()):
                step.reporters |= 1 << record.sender
            if senders.has_relaunch and senders.before and reporters_before:
                lost = self._recount(step, reporters_before)
                if step.announced is not None and any(s.is_superseded_at(key[0]) for s in lost):
                    rolled_back.setdefault(step.attempt, step.step)
        for attempt, first in rolled_back.items():
            self._log.withdraw(Kind.ROLLBACK, first, attempt)
            self._load(_OF_ONE_ATTEMPT, [(first, MAX_INTEGER)], attempt)
            for (number, its_attempt), step in self._steps.items():
                if its_attempt == attempt and number >= first:
                    step.announced = None  # Whatever still counts is announced again.
            hidden = self._senders_of(attempt).replaced_from_the_start()
            if notice := notices.reused_name(self.stream.run, self.stream.role, hidden, attempt):
                self._notices[attempt] = notice

    def _recount(self, step: Step, reporters_before: int) -> Iterable[Sender]:
        """Compare a step's counted senders with those it had. Return the ones that it has lost."""
        senders, number = self._senders_of(step.attempt), step.step
        before = senders.headcount_before.counted(number, reporters_before)
        after = self._counted_senders(step)
        stood = senders.headcount_before.stands(number, reporters_before)
        stands = senders.headcount.stands(number, step.reporters)
        if before != after & reporters_before:
            self._recounted.add((number, step.attempt))
        if stood != stands:
            self._contested.add(number)
        if before & ~after:
            step.reopen()  # A new process is redoing it.
        return senders.headcount.among(before & ~after if stands else before)

    def _choose_counted_attempts(self, numbers: set[int]) -> None:
        """Decide which attempt counts at each of these steps."""
        if len(self._resumes) > 1:  # The only attempt has no rivals to load.
            self._load(_OF_ANY_ATTEMPT, [(number, number) for number in numbers])
        contested = sorted(key for key in self._steps if key[0] in numbers)
        flipped = []
        for number, keys in groupby(contested, key=lambda key: key[0]):
            rivals = {attempt: self._steps[number, attempt] for _, attempt in keys}
            standing = [
                attempt
                for attempt, step in rivals.items()
                if self._senders_of(attempt).headcount.stands(number, step.reporters)
            ]
            winner = rules.counted_attempt(self.stream.role, number, standing, self._resumes)
            for attempt, step in rivals.items():
                if step.counted != (attempt == winner):
                    step.counted = attempt == winner
                    flipped.append((number, number))
                if not step.counted and step.announced is not None:
                    step.announced = None
                    self._log.withdraw(Kind.REPLACED, number, winner or attempt)
        for first, last in merged_ranges(flipped):
            blocks.invalidate(self._tx, self.stream, first, last)

    def _update_step(self, step: Step) -> None:
        """Give a step its new state. If it is closed and has changed, log it."""
        key = (step.step, step.attempt)
        new = self._new_records_by_step.get(key, [])
        state_before = step.state
        counted = self._counted_senders(step)
        self._update_state(step, counted)

        is_revised = step.state != state_before or key in self._recounted
        if (new or is_revised) and step.counted:
            blocks.invalidate(self._tx, self.stream, step.step, step.step)
        # A step that closed while it was not counted is news to followers once it counts.
        unannounced = step.counted and step.announced is None
        if step.state == State.OPEN or not (new or is_revised or unannounced):
            return
        kind = self._announce(step, counted) if step.counted else Kind.UNCOUNTED
        headcount = self._senders_of(step.attempt).headcount
        has_many_senders = step.reporters.bit_count() > _FEW_SENDERS
        only_adds = has_many_senders and not is_revised and kind is not Kind.CLOSED
        if only_adds:
            counted_new = [record for record in new if counted >> record.sender & 1]
            self._log.add_late(kind, step, counted_new, new)
        else:
            stored = [] if key in self._created else records.of_step(self._tx, step)
            self._log.add_closed(kind, step, headcount.among(counted), stored + new)
        step.replaceable = only_adds

    def _update_state(self, step: Step, counted: int) -> None:
        headcount = self._senders_of(step.attempt).headcount
        progress, world_size = headcount.progress(step.step, counted), headcount.world_size(counted)
        if progress.whole == world_size:
            step.state = State.COMPLETE
        elif progress.passed == world_size or (step.step, step.attempt) in self._timed_out:
            step.state = State.PARTIAL
        elif step.state == State.COMPLETE:
            step.reopen()  # A rank that seemed to have finished it has not.
        if progress.passed and step.finished_at is None:
            step.finished_at = self.now  # The other ranks' timeout starts here.

    def _counted_senders(self, step: Step) -> int:
        """Once the step has its new reporters: a bit for each sender whose records make it up."""
        key = (step.step, step.attempt)
        if key not in self._counted:
            self._counted[key] = self._senders_of(key[1]).headcount.counted(key[0], step.reporters)
        return self._counted[key]

    def _senders_of(self, attempt: int) -> ChangedSenders:
        if attempt not in self._senders:
            before = self._senders_before.get(attempt, {})
            if (headcount := self.known_senders.headcounts.get(attempt)) is None:
                saved = streams.senders(self._tx, self.stream.id, attempt)
                headcount = Headcount(replaced(saved, before.values()))
            pushed = [self._senders_after[attempt, number] for number in sorted(before)]
            where = (self._tx, self.stream.id, attempt)
            self._senders[attempt] = ChangedSenders(*where, headcount, before, pushed)
        return self._senders[attempt]

    def _announce(self, step: Step, counted: int) -> Kind:
        """Decide whether followers should take a counted step as newly closed, or as amended."""
        headcount = self._senders_of(step.attempt).headcount
        if headcount.is_stray(step.step, counted):
            if step.announced is None:
                return Kind.UNCOUNTED
        elif rules.is_leap(step.step, self._log.latest_step):
            self._withdraw_stray_steps(step.attempt)
        if step.announced is not None:
            if any(sender.began <= step.announced for sender in headcount.among(counted)):
                return Kind.AMENDED
            # Every sender is newer than those that first closed the step. So the job was
            # relaunched without a new attempt number, and has redone it.
            kind = Kind.REPLACED if self.stream.role == EVAL_ROLE else Kind.ROLLBACK
            self._log.withdraw(kind, step.step, step.attempt)
        step.announced = max(sender.began for sender in headcount.among(counted))
        return Kind.CLOSED

    def _withdraw_stray_steps(self, attempt: int) -> None:
        """Take back from followers the far steps that no sender has gone on from."""
        senders = self._senders_of(attempt).headcount.senders
        bound = rules.highest_real_step([each for each in senders if each.superseded_from is None])
        self._load(_OF_ONE_ATTEMPT, [(bound + 1, MAX_INTEGER)], attempt)
        for (number, its_attempt), stray in self._steps.items():
            if its_attempt == attempt and number > bound and stray.announced is not None:
                stray.announced = None
                self._log.withdraw(Kind.REPLACED, number, attempt)

    def _save(self) -> None:
        tx, stream = self._tx, self.stream
        tx.run_many(_INSERT_RECORD, [record.to_row() for record in self._new_records])
        tx.run_many(_SAVE_STEP, [step.to_row() for step in self._steps.values()])
        self._log.save()
        # An earlier attempt is read again if it is heard again, which is rare.
        latest = max(self._resumes, default=0)
        headcounts = {a: each for a, each in self.known_senders.headcounts.items() if a == latest}
        headcounts |= {attempt: each.headcount for attempt, each in self._senders.items()}
        self.known_senders.headcounts = headcounts
        sender_cache.keep(stream, self.known_senders)
        streams.save(tx, stream)

    def _load(
        self, query: Statement, ranges: Iterable[StepRange], attempt: int | None = None
    ) -> None:
        where = {"stream": self.stream.id, "attempt": attempt}
        for first, last in merged_ranges(ranges):
            self._track(self._tx.rows(query, first=first, last=last, **where))

    def _track(self, rows: Iterable[Row]) -> list[Step]:
        """Add rows to the steps that may change. One that is there already keeps its changes."""
        loaded = map(Step.from_row, rows)
        return [self._steps.setdefault((step.step, step.attempt), step) for step in loaded]

"""One process's steps: when each has ended, and when the process has gone back to redo some.

This runs on the reporter's thread, so that the training thread pays nothing for it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import msgspec

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import Entry, merge_records, to_checkpoints, to_records
from rlvitals.warn_once import WarnOnce

_MAX_BITS = 4_096
_MAX_OPEN_STEPS = 1_000
_MAX_KEPT_RECORDS = 5_000


class Marker(Enum):
    """Stands in an entry in place of the statistics."""

    NEW_SENDER = auto()
    NEW_TRAINING = auto()
    SENDER_ENDED = auto()
    REPORTER_CLOSED = auto()
    CHECKPOINT = auto()
    CONFIG = auto()


class _Logged(NamedTuple):
    """What was logged to a step, as one bit for each metric's name and one for each slice."""

    metrics: int = 0
    slices: int = 0

    def union(self, other: "_Logged") -> "_Logged":
        return _Logged(self.metrics | other.metrics, self.slices | other.slices)

    def repeats(self, before: "_Logged") -> bool:
        """Half must be old, so that an evaluation that shares `epoch` with training is new."""
        old = (self.metrics & before.metrics).bit_count()
        return bool(old and self.slices & before.slices) and 2 * old >= self.metrics.bit_count()


def _bits_of(keys: Iterable[Hashable], bits: dict[Hashable, int]) -> int:
    """Each new key gets the next bit. Those past the limit share the last."""
    found = 0
    for key in keys:
        if len(bits) < _MAX_BITS:
            bits.setdefault(key, len(bits))
        found |= 1 << bits.get(key, _MAX_BITS)
    return found


class StepHistory:
    """The steps that one reporter has ended, and what it logged to each.

    Attributes:
        last_ended: The step that it ended most recently.
        redone: That step, if it was an old one and had the same metrics again.
    """

    def __init__(self) -> None:
        self.last_ended: int | None = None
        self.redone: int | None = None
        self._metric_bits: dict[Hashable, int] = {}
        self._slice_bits: dict[Hashable, int] = {}
        self._steps = array("q")
        self._logged: list[_Logged] = []
        self._logged_since_end: dict[int, _Logged] = {}

    def has_ended(self, step: int) -> bool:
        index = bisect_left(self._steps, step)
        return index < len(self._steps) and self._steps[index] == step

    def is_repeating(self, step: int) -> bool:
        """Whether `step` had ended, and the same metrics have been logged to it since."""
        logged = self._logged_since_end.get(step, _Logged())
        return self.has_ended(step) and logged.repeats(self._logged[bisect_left(self._steps, step)])

    def add(self, record: wire.Record) -> None:
        if not record.stats:
            return
        metrics = _bits_of(record.stats, self._metric_bits)
        slices = _bits_of([frozenset(record.slice.items())], self._slice_bits)
        pending = self._logged_since_end
        pending[record.step] = pending.get(record.step, _Logged()).union(_Logged(metrics, slices))
        if len(pending) > _MAX_OPEN_STEPS:
            del pending[next(iter(pending))]

    def end(self, step: int) -> int | None:
        """Note the end of `step`. If that shows a rollback, return the first step redone."""
        repeats = self.is_repeating(step)
        logged = self._logged_since_end.pop(step, _Logged())
        index = bisect_left(self._steps, step)
        previous, self.redone, self.last_ended = self.redone, None, step
        if not self.has_ended(step):
            self._steps.insert(index, step)
            self._logged.insert(index, logged)
            return None
        self._logged[index] = self._logged[index].union(logged)
        if repeats or previous == step:
            self.redone = step
        return previous if repeats and index and self._steps[index - 1] == previous else None

    def forget_from(self, step: int) -> None:
        index = bisect_left(self._steps, step)
        del self._steps[index:], self._logged[index:]
        self._logged_since_end.clear()
        self.last_ended = self.redone = None


class Timeline:
    """Turns the calls of the reporters that share a sender into that sender's records."""

    def __init__(self, next_sender: Callable[[bool], Identity], warnings: WarnOnce) -> None:
        """`next_sender` is told whether a new `train()` is the reason."""
        self._next_sender, self._warnings = next_sender, warnings
        self._histories: set[StepHistory] = set()
        # The records since an old step was first logged again. A rollback sends them once more.
        self._kept: list[tuple[StepHistory, wire.Record]] = []
        # The steps of those that there was no room for. No rollback can begin at one.
        self._unkept_steps: set[int] = set()
        # A step that one reporter has ended, and the others that are expected to end it too.
        self._held_step = 0
        self._awaited: set[StepHistory] = set()

    @property
    def is_redoing(self) -> bool:
        """Whether old steps are being logged again, which may turn out to be a rollback."""
        return bool(self._kept)

    def translate(
        self, entries: Iterable[Entry]
    ) -> Iterator[wire.Record | wire.Checkpoint | FlatConfig | Identity]:
        """The records of `entries`. Those after an `Identity` belong to that new sender."""
        for (history, marker), calls in groupby(entries, _source):
            if marker in (Marker.NEW_SENDER, Marker.NEW_TRAINING):
                yield from self._release_end()
                yield self._begin_again(0, new_training=marker is Marker.NEW_TRAINING)
            elif marker is Marker.SENDER_ENDED:
                yield from self._release_end()
            elif marker is Marker.CHECKPOINT:
                yield from to_checkpoints(calls, self._warnings)
            elif marker is Marker.CONFIG:
                yield from (call[2] for call in calls)
            elif marker is Marker.REPORTER_CLOSED:
                self._histories.discard(history)
                yield from self._stop_awaiting(history)
            else:
                self._histories.add(history)
                for record in to_records(calls, self._warnings):
                    yield from self._follow(history, record)

    def _follow(
        self, history: StepHistory, record: wire.Record
    ) -> Iterator[wire.Record | Identity]:
        step, previous = record.step, history.last_ended
        history.add(record)
        if len(self._kept) > _MAX_KEPT_RECORDS:
            self._make_room()
        is_old = any(each.has_ended(step) for each in self._histories)
        if self._kept or is_old:
            self._kept.append((history, record))
        if not record.last:
            yield record
            return
        if step in self._unkept_steps and history.is_repeating(step):
            self._warnings.warn(
                "large rollback",
                f"step {step} was ended again, with too many slices to replace its old values, so "
                "both add up. To roll back, close the reporter and make a new one.",
            )
        if (first := history.end(step)) is not None and first not in self._unkept_steps:
            yield from self._roll_back(first)
            return
        if not is_old:
            self._forget_redoing()
        elif not any(h.redone is not None or h.is_repeating(step) for h in self._histories):
            self._kept = []
        yield from self._end_together(history, record, previous)

    def _make_room(self) -> None:
        """Pool the kept records, of which a slow step has thousands. Failing that, drop them."""
        merged: list[tuple[StepHistory, wire.Record]] = []
        for are_ends, kept in groupby(self._kept, lambda each: each[1].last):
            if are_ends:
                merged += kept
                continue
            by_history: dict[StepHistory, list[wire.Record]] = {}
            for history, record in kept:
                by_history.setdefault(history, []).append(record)
            for history, records in by_history.items():
                merged += [(history, record) for record in merge_records(records)]
        if len(merged) > 0.75 * _MAX_KEPT_RECORDS:
            self._unkept_steps.update(record.step for _, record in merged)
            merged = []
        self._kept = merged

    def _forget_redoing(self) -> None:
        """The process has gone on, so whatever it logged to old steps only amended them."""
        self._kept, self._unkept_steps = [], set()
        for history in self._histories:
            history.redone = None

    def _end_together(
        self, history: StepHistory, record: wire.Record, previous: int | None
    ) -> Iterator[wire.Record]:
        """Hold a step's end for the reporters that ended the one before, but for one step only.

        What they logged after the end would still add up, but the alerts would not see it.
        """
        step = record.step
        if self._awaited and step == self._held_step:
            self._awaited.discard(history)
        elif previous is not None and step > max(previous, self._held_step if self._awaited else 0):
            yield from self._release_end()
            self._held_step = step
            self._awaited = {each for each in self._histories if each.last_ended == previous}
        if self._awaited and step == self._held_step:
            record = msgspec.structs.replace(record, last=False)
        yield record

    def _stop_awaiting(self, history: StepHistory) -> Iterator[wire.Record]:
        if self._awaited == {history}:
            yield from self._release_end()
        self._awaited.discard(history)

    def _release_end(self) -> Iterator[wire.Record]:
        if self._awaited:
            self._awaited = set()
            yield wire.Record(self._held_step, last=True)

    def _roll_back(self, first: int) -> Iterator[wire.Record | Identity]:
        """Send the redone steps again, as a new sender that supersedes from `first` on."""
        kept = self._kept
        start = next((i for i, (_, record) in enumerate(kept) if record.step == first), len(kept))
        yield from self._release_end()
        yield self._begin_again(first)
        for history, record in kept[start:]:
            if record.step >= first:
                history.add(record)
                if record.last:
                    history.end(record.step)
                yield record

    def _begin_again(self, step: int, *, new_training: bool = False) -> Identity:
        for history in self._histories:
            history.forget_from(step)
        identity = self._next_sender(new_training)
        self._forget_redoing()  # Only now, because the uploader's thread reads `is_redoing`.
        return identity


def _source(entry: Entry) -> tuple[StepHistory, Marker | None]:
    return entry[4], entry[1] if isinstance(entry[1], Marker) else None

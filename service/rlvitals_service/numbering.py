"""What a sender's record numbers show: which records are repeats, and which steps lost some."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence

import msgspec

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.steps import StepRange, is_leap

Mark = tuple[int, int]
"""A record's `seq` and its step."""


def has_seq(seen: Sequence[int], seq: int) -> bool:
    """Whether a sender has already delivered the record numbered `seq`.

    `seen` holds the starts and ends of half-open ranges, in order: [0, 3, 5, 6] means 0, 1, 2
    and 5. A sender without gaps therefore takes two numbers, however long it runs.
    """
    return bisect_right(seen, seq) % 2 == 1


def add_seq(seen: list[int], seq: int) -> None:
    """Add a `seq` that is not in `seen` yet, joining it to the ranges that it touches."""
    index = bisect_right(seen, seq)
    seen[index:index] = [seq, seq + 1]
    if index + 2 < len(seen) and seen[index + 2] == seq + 1:
        del seen[index + 1 : index + 3]
    if index > 0 and seen[index - 1] == seq:
        del seen[index - 1 : index + 1]


class Numbering(msgspec.Struct, omit_defaults=True):
    """Where the gaps of a sender that promised none lie among its steps. Stored by field name.

    Attributes:
        ends: The records that ended a step, but only the first and last of each unbroken range.
        records: The same for all records, for as long as the sender has ended no step.
        next_seq: The highest that the sender has given. Every lower `seq` was sent or lost.
        leapt_from: For each of `ends` that is a leap, by `seq`, the step that was due instead.
            The leap may be a stray, so records after it may belong to any step from that one on.
    """

    ends: list[Mark] = []
    records: list[Mark] = []
    next_seq: int = 0
    leapt_from: dict[int, int] = {}

    def add(self, seq: int, step: int, ends_step: bool) -> None:
        if ends_step:
            index = bisect_left(self.ends, (seq, step))
            if index and is_leap(self.ends[index - 1][1], step):
                earlier_seq, earlier_step = self.ends[index - 1]
                self.leapt_from[seq] = self.leapt_from.get(earlier_seq, earlier_step + 1)
            self.ends.insert(index, (seq, step))
            self.records.clear()
        elif not self.ends:
            insort(self.records, (seq, step))

    def forget_inner_marks(self, seen: Sequence[int]) -> None:
        """Keep the marks that border on a gap, or may come to."""
        marks = self.ends or self.records
        ranges = [-1, *(bisect_right(seen, seq) for seq, _ in marks), -2]
        marks[:] = [mark for index, mark in enumerate(marks) if ranges[index] != ranges[index + 2]]
        if self.leapt_from:
            kept = {seq for seq, _ in marks}
            self.leapt_from = {seq: step for seq, step in self.leapt_from.items() if seq in kept}

    def gaps(self, seen: Sequence[int]) -> list[StepRange]:
        """For each gap in `seen`, the steps from the last ended before it to the first after it."""
        if len(seen) == 2 and seen[0] == 0 and self.next_seq <= seen[1]:
            return []  # The usual case: every number from 0 on has arrived.
        marks = self.ends or self.records
        edges = [0, *seen, self.next_seq]
        found = set()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if start < end:
                index = bisect_left(marks, (start, 0))
                before = self.leapt_from.get(*marks[index - 1]) if index else 0
                after = marks[index][1] if index < len(marks) else MAX_INTEGER
                found.add((min(before, after), max(before, after)))
        return sorted(found)

"""What a sender's record numbers show: which records are repeats, and which steps lost some."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence

import msgspec

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.steps import StepRange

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
    """

    ends: list[Mark] = []
    records: list[Mark] = []
    next_seq: int = 0

    def add(self, seq: int, step: int, ends_step: bool) -> None:
        if ends_step:
            insort(self.ends, (seq, step))
            self.records.clear()
        elif not self.ends:
            insort(self.records, (seq, step))

    def forget_inner_marks(self, seen: Sequence[int]) -> None:
        """Keep the marks that border on a gap, or may come to."""
        marks = self.ends or self.records
        ranges = [-1, *(bisect_right(seen, seq) for seq, _ in marks), -2]
        marks[:] = [mark for index, mark in enumerate(marks) if ranges[index] != ranges[index + 2]]

    def gaps(self, seen: Sequence[int]) -> list[StepRange]:
        """For each gap in `seen`, the steps from the last ended before it to the first after it."""
        marks = self.ends or self.records
        edges = [0, *seen, self.next_seq]
        found = set()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if start < end:
                index = bisect_left(marks, (start, 0))
                before = marks[index - 1][1] if index else 0
                after = marks[index][1] if index < len(marks) else MAX_INTEGER
                found.add((min(before, after), max(before, after)))
        return sorted(found)

"""Statistics that stay on their device until someone asks for the numbers."""

from __future__ import annotations

from typing import Protocol

from rlvitals import catalog
from rlvitals.readings import Readings, pool
from rlvitals.summary import Summary


class Part(Protocol):
    """What one call measured. It owns its tensors and shares none with the caller."""

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""

    def read(self) -> Readings:
        """Copy to the host and finish the arithmetic. Any thread may call this, repeatedly."""


class Stats:
    """The statistics of one or more micro-batches. `a + b` merges, and `Stats()` is empty."""

    __slots__ = ("_parts",)

    def __init__(self, *parts: Part) -> None:
        self._parts = parts

    def __add__(self, other: Stats) -> Stats:
        if not isinstance(other, Stats):
            return NotImplemented
        return Stats(*self._parts, *other._parts)

    def __radd__(self, other: int) -> Stats:
        """Let the built-in `sum`, which starts from 0, merge a list."""
        return self if other == 0 else NotImplemented

    def summaries(self) -> dict[str, Summary]:
        """Return each metric's pooled summary. This is the only call that waits for the device."""
        return catalog.with_derived(read(self).stats)


def read(stats: Stats) -> Readings:
    """Bring `stats` to the host, without the metrics that are derived after pooling."""
    return pool([part.read() for part in stats._parts])


def nbytes(stats: Stats) -> int:
    """The memory that `stats` keeps alive, roughly."""
    return sum([part.nbytes for part in stats._parts])

"""Statistics that stay on their device until someone asks for the numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rlvitals import catalog
from rlvitals.readings import Readings, pool
from rlvitals.summary import Summary

if TYPE_CHECKING:
    from rlvitals.tensors.engine.labels import Labels

_LABEL_BYTES = 128  # Per sequence, roughly.


class Part(Protocol):
    """What one call measured. It owns its tensors and shares none with the caller."""

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""

    @property
    def sequences(self) -> int | None:
        """How many it has a row for. None if its observations are not of sequences."""

    def read(self, labels: Labels | None = None) -> Readings:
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

    def label(self, slices: Mapping[str, Any] | None = None, *, ids: Any = None) -> Stats:
        """Return one micro-batch's statistics with its sequences labelled, for diagnosis.

        Args:
            slices: Each label's value for every sequence, such as `{"task": ["math", "code"]}`,
                or one value for all. None leaves a sequence without that label.
            ids: Your own id for each sample. Those of the few with the worst `k3` are sent.
        """
        from rlvitals.tensors.engine.labels import Labels  # Only a caller with tensors gets here.

        if any(isinstance(part, _Labelled) for part in self._parts):
            raise ValueError("These statistics have labels already. Give them all in one call.")
        sizes = {part.sequences for part in self._parts}
        labels = {n: Labels(slices or {}, ids, n) for n in sizes if n is not None}
        return Stats(
            *[
                part if part.sequences is None else _Labelled(part, labels[part.sequences])
                for part in self._parts
            ]
        )

    def summaries(self) -> dict[str, Summary]:
        """Return each metric's pooled summary. This is the only call that waits for the device."""
        return catalog.with_derived(read(self).stats)


class _Labelled(NamedTuple):
    part: Part
    labels: Labels

    @property
    def nbytes(self) -> int:
        return self.part.nbytes + _LABEL_BYTES * (self.sequences or 0)

    @property
    def sequences(self) -> int | None:
        return self.part.sequences

    def read(self, labels: Labels | None = None) -> Readings:
        return self.part.read(self.labels)


def read(stats: Stats) -> Readings:
    """Bring `stats` to the host, without the metrics that are derived after pooling."""
    return pool([part.read() for part in stats._parts])


def nbytes(stats: Stats) -> int:
    """The memory that `stats` keeps alive, roughly."""
    return sum([part.nbytes for part in stats._parts])

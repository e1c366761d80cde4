"""Statistics that stay on their device until someone asks for the numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from rlvitals import catalog
from rlvitals.readings import Readings, pool
from rlvitals.summary import Summary

_LABEL_BYTES = 128  # Per sequence, roughly.


class Measurement(Protocol):
    """What one call measured. It owns its tensors and shares none with the caller."""

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""

    def read(self) -> Readings:
        """Copy to the host and finish the arithmetic. Any thread may call this, repeatedly."""


class Labellable(ABC):
    """A `Measurement` that can be sliced.

    Labels may be tensors, and this module works without torch, so the measurement copies them.

    Attributes:
        source: The call that made it. A micro-batch has one measurement from each source.
        sequences: How many it has a row for. None for a single number, which belongs to none.
    """

    source: str
    sequences: int | None

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def copy_labels(self, slices: Mapping[str, Any], ids: Any) -> Any:
        """Check and copy labels, for `read` of any measurement with as many sequences."""

    @abstractmethod
    def read(self, labels: Any = None) -> Readings: ...


class Stats:
    """The statistics of one or more micro-batches. `a + b` merges, and `Stats()` is empty."""

    __slots__ = ("_measurements",)

    def __init__(self, *measurements: Measurement) -> None:
        self._measurements = measurements

    def __add__(self, other: Stats) -> Stats:
        if not isinstance(other, Stats):
            return NotImplemented
        return Stats(*self._measurements, *other._measurements)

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
        if any(isinstance(each, _Labelled) for each in self._measurements):
            raise ValueError("These statistics have labels already. Give them all in one call.")
        labels: dict[int, Any] = {}  # One copy serves all measurements of the same size.
        result: list[Measurement] = []
        for each in self._measurements:
            if isinstance(each, Labellable) and each.sequences is not None:
                if each.sequences not in labels:
                    labels[each.sequences] = each.copy_labels(slices or {}, ids)
                result.append(_Labelled(each, labels[each.sequences]))
            else:
                result.append(each)
        return Stats(*result)

    def summaries(self) -> dict[str, Summary]:
        """Return each metric's pooled summary. This is the only call that waits for the device."""
        return catalog.with_derived(read(self).stats)


class _Labelled(NamedTuple):
    measurement: Labellable
    labels: Any

    @property
    def nbytes(self) -> int:
        return self.measurement.nbytes + _LABEL_BYTES * (self.measurement.sequences or 0)

    def read(self) -> Readings:
        return self.measurement.read(self.labels)


def read(stats: Stats) -> Readings:
    """Bring `stats` to the host, without the metrics that are derived after pooling."""
    return pool([each.read() for each in stats._measurements])


def nbytes(stats: Stats) -> int:
    """The memory that `stats` keeps alive, roughly."""
    return sum([each.nbytes for each in stats._measurements])

"""Statistics that stay on their device until they are logged or read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rlvitals import catalog
from rlvitals.devices.results import DeviceResult, start_copy
from rlvitals.readings import Readings, pool
from rlvitals.summary import Summary

_ROWS_PER_TABLE = 2**13
"""How many are read together. The host needs a few kilobytes for each while it reads them."""


class Measurement(Protocol):
    """What one call measured. It owns its tensors and shares none with the caller.

    One that reads from a device also has `results`: all its `DeviceResult`s, for one copy to bring.
    """

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""

    def read(self) -> Readings:
        """Wait for the device and finish the arithmetic. Any thread may call this, repeatedly."""


class HostMeasurement(NamedTuple):
    """Statistics that have been read already."""

    readings: Readings
    nbytes: int

    def read(self) -> Readings:
        return self.readings


class Combinable(ABC):
    """A measurement that is read together with others of its kind, as one table.

    The host's arithmetic costs little more for hundreds of micro-batches than for one.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many it adds to the table."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""

    @property
    @abstractmethod
    def results(self) -> Sequence[DeviceResult]:
        """All that it reads from a device."""

    @property
    @abstractmethod
    def kind(self) -> Hashable:
        """Equal for measurements whose rows go through the same arithmetic."""

    @abstractmethod
    def read_together(self, alike: Sequence[Any]) -> Readings:
        """Pool `alike`, which are of this one's kind. Each of them counts as a micro-batch."""


class Labellable(Combinable):
    """A measurement that can be sliced.

    Labels may be tensors, and this module works without torch, so the measurement copies them.

    Attributes:
        source: The call that made it. A micro-batch has one measurement from each source.
        sequences: How many it has measured. None for a single number, which belongs to none.
    """

    source: str
    sequences: int | None

    @abstractmethod
    def copy_labels(self, slices: Mapping[str, Any], ids: Any) -> Any:
        """Check and copy labels, for any measurement with as many sequences.

        The copy has `nbytes`, `results` and a `kind` of its own.
        """

    @abstractmethod
    def read_together(self, alike: Sequence[Any], labels: Sequence[Any] = ()) -> Readings:
        """`labels` is empty, or has a copy for each of `alike`, and those are of one kind too."""


class Stats:
    """The statistics of one or more micro-batches. `a + b` merges, and `Stats()` is empty."""

    __slots__ = ("_measurements",)

    def __init__(self, *measurements: Measurement | Combinable) -> None:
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

        Label each micro-batch before adding it to others. A single number from `measure` belongs
        to no sequence, so it takes only the labels that have one value for all.

        Args:
            slices: Each label's value for every sequence, such as `{"task": ["math", "code"]}`,
                or one value for all. None leaves a sequence without that label.
            ids: Your own id for each sample. Those of the few with the worst `k3` are sent.
        """
        slices = slices or {}
        if not isinstance(slices, Mapping):
            raise TypeError('Give slices by name, as in label({"task": ["math", "code"]}).')
        if any(isinstance(each, _Labelled) for each in self._measurements):
            raise ValueError("These statistics have labels already. Give them all in one call.")
        for_all = {name: value for name, value in slices.items() if not is_per_sequence(value)}
        if len(for_all) < len(slices) or is_per_sequence(ids):
            _check_one_micro_batch([m for m in self._measurements if isinstance(m, Labellable)])

        copies: dict[int | None, Any] = {}  # One copy serves all measurements of the same size.
        labelled = list(self._measurements)
        for index, each in enumerate(labelled):
            if isinstance(each, Labellable):
                if is_first := each.sequences not in copies:
                    given = (for_all, None) if each.sequences is None else (slices, ids)
                    copies[each.sequences] = each.copy_labels(*given)
                labelled[index] = _Labelled(each, copies[each.sequences], is_first)
        return Stats(*labelled)

    def summaries(self) -> dict[str, Summary]:
        """Return each metric's pooled summary. This is the only call that waits for the device."""
        start_copy(device_results(self))
        return catalog.with_derived(read(self).stats)


def is_per_sequence(label: object) -> bool:
    """Whether a label holds a value for each sequence, rather than one for all."""
    is_single = isinstance(label, str | bytes | Mapping) or getattr(label, "ndim", 1) == 0
    return isinstance(label, Iterable) and not is_single


def _check_one_micro_batch(measurements: Sequence[Labellable]) -> None:
    """Sizes can't tell micro-batches apart, but two measurements from the same call do."""
    sources = [each.source for each in measurements if each.sequences is not None]
    if measurements and not sources:
        raise ValueError(
            f"{measurements[0].source} measured a single number, which can't take a label per "
            "sequence. Measure a value per sequence, or give one label for all."
        )
    if len(set(sources)) < len(sources):
        raise ValueError(
            f"These statistics hold several results of {max(sources, key=sources.count)}, so a "
            "label per sequence can't say which it is for. Label first and then add, as in "
            "a.label(...) + b.label(...)."
        )


class _Labelled(Combinable):
    """Several measurements may share `labels`. One of them `owns_labels`, and counts their size."""

    __slots__ = ("labels", "measurement", "owns_labels")

    def __init__(self, measurement: Labellable, labels: Any, owns_labels: bool) -> None:
        self.measurement, self.labels, self.owns_labels = measurement, labels, owns_labels

    @property
    def rows(self) -> int:
        return self.measurement.rows

    @property
    def nbytes(self) -> int:
        return self.measurement.nbytes + (self.labels.nbytes if self.owns_labels else 0)

    @property
    def results(self) -> Sequence[DeviceResult]:
        return (*self.measurement.results, *self.labels.results)

    @property
    def kind(self) -> Hashable:
        return self.measurement.kind, self.labels.kind

    def read_together(self, alike: Sequence[_Labelled]) -> Readings:
        measurements = [each.measurement for each in alike]
        return self.measurement.read_together(measurements, [each.labels for each in alike])


class PartOfStats(Combinable):
    """The part of `stats` that `select(readings, *arguments)` keeps.

    `select` may only leave things out, so that it gives the same before pooling and after.
    """

    def __init__(self, stats: Stats, select: Callable[..., Readings], *arguments: Hashable) -> None:
        self._stats, self._select, self._arguments = stats, select, arguments

    @property
    def rows(self) -> int:
        """None of its own: reading `stats` bounds their tables."""
        return 0

    @property
    def nbytes(self) -> int:
        return nbytes(self._stats)

    @property
    def results(self) -> Sequence[DeviceResult]:
        return device_results(self._stats)

    @property
    def kind(self) -> Hashable:
        return self._select, self._arguments

    def read_together(self, alike: Sequence[PartOfStats]) -> Readings:
        return self._select(read(*[each._stats for each in alike]), *self._arguments)


def read(*stats: Stats) -> Readings:
    """Bring `stats` to the host and pool them, without the metrics that are derived afterwards."""
    parts: list[Readings] = []
    kinds: dict[Hashable, list[Combinable]] = {}
    for measurement in [measurement for each in stats for measurement in each._measurements]:
        if isinstance(measurement, Combinable):
            kinds.setdefault(measurement.kind, []).append(measurement)
        else:
            parts.append(measurement.read())
    for alike in kinds.values():
        parts += [table[0].read_together(table) for table in _into_tables(alike)]
    return pool(parts)


def _into_tables(alike: list[Combinable]) -> Iterator[list[Combinable]]:
    start = rows = 0
    for end, each in enumerate(alike, 1):
        rows += each.rows
        if rows >= _ROWS_PER_TABLE or end == len(alike):
            yield alike[start:end]
            start, rows = end, 0


def device_results(stats: Stats) -> list[DeviceResult]:
    """All that reading `stats` needs from a device."""
    return [result for each in stats._measurements for result in getattr(each, "results", ())]


def nbytes(stats: Stats) -> int:
    """The memory that `stats` keeps alive, roughly."""
    return sum([each.nbytes for each in stats._measurements])

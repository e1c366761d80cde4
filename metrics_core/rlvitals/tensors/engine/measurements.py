"""The results that wait on a device, inside `Stats`, until a thread reads them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.results import DeviceResult
from rlvitals.readings import Readings
from rlvitals.stats import Labellable
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.grid import Grid, check_offsets
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import (
    Array,
    Indices,
    Partition,
    RowSummaries,
    SequenceTable,
    run_starts,
)

_OBJECT_BYTES = 400
"""Roughly what a measurement takes, apart from its tensors."""


class TensorMeasurement(Labellable):
    """A measurement whose labels may be tensors too. A subclass adds `read_together`."""

    def __init__(self, source: str, sequences: int | None, result: DeviceResult) -> None:
        self.source, self.sequences, self._result = source, sequences, result

    @property
    def rows(self) -> int:
        return 1 if self.sequences is None else self.sequences

    @property
    def nbytes(self) -> int:
        return _OBJECT_BYTES + self._result.nbytes

    @property
    def kind(self) -> Hashable:
        return type(self), self.source

    @property
    def results(self) -> Sequence[DeviceResult]:
        return (self._result,)

    def copy_labels(self, slices: Mapping[str, Any], ids: Any) -> Labels:
        return Labels(slices, ids, 1 if self.sequences is None else self.sequences)


class KernelStats(TensorMeasurement):
    """A kernel's outputs.

    Args:
        outputs: What `reduce` returned.
        extras: Further small tensors that the host needs. They are not copied.
    """

    def __init__(
        self, kernel: Kernel, grid: Grid, outputs: Tensor, extras: Mapping[str, Tensor]
    ) -> None:
        result = DeviceResult(outputs, grid.row_sequence, *extras.values(), *grid.unchecked_offsets)
        super().__init__(kernel.name, grid.sequences, result)
        self.kernel, self._tokens, self._names = kernel, grid.tokens, tuple(extras)
        self._dtype, self._is_cut = outputs.dtype, grid.row_sequence is not None
        self._rows = outputs.shape[1]

    @property
    def rows(self) -> int:
        return self._rows

    @property
    def kind(self) -> Hashable:
        """It goes by value, because unpickling and `torch.compile` make kernels anew."""
        outputs = tuple(self.kernel.layout.outputs)
        return super().kind, outputs, self._names, self._dtype, self._is_cut

    def read_together(
        self, alike: Sequence[KernelStats], labels: Sequence[Labels] = ()
    ) -> Readings:
        return self.readings(self.table(alike), labels)

    def readings(
        self,
        table: SequenceTable,
        labels: Sequence[Labels],
        more_slices: Mapping[str, Partition] | None = None,
    ) -> Readings:
        """All that follows from a table of this kind. `to_readings` describes the arguments."""
        return to_readings(self.metrics(table), table.batches, labels, more_slices=more_slices)

    def metrics(self, table: SequenceTable) -> dict[str, RowSummaries]:
        return self.kernel.metrics(table)

    def table(
        self, alike: Sequence[KernelStats], parts: Sequence[NDArray[Any]] = ()
    ) -> SequenceTable:
        """Wait for the device, join `alike`, and pool the rows of each sequence.

        Args:
            parts: For each of `alike`, the kernel's outputs for only some of its tokens, to pool in
                place of the whole.
        """
        outputs, row_sequences, *rest = zip(*[each._to_host() for each in alike], strict=True)
        extras = {name: joined(arrays) for name, arrays in zip(self._names, rest, strict=True)}
        with np.errstate(over="ignore", invalid="ignore"):  # Huge values have no variance.
            values, counts = by_plane(self.kernel, np.concatenate(parts or outputs, 1)[..., 0])
            if self._is_cut:
                firsts = np.cumsum([0, *[each.sequences or 0 for each in alike[:-1]]])
                shifts = firsts.repeat([len(each) for each in row_sequences])
                starts = run_starts(np.concatenate(row_sequences) + shifts)
                values = {name: rows.merged(starts) for name, rows in values.items()}
                counts = {name: np.add.reduceat(count, starts) for name, count in counts.items()}
        return SequenceTable(values, counts, extras, batch_numbers(alike))

    def _to_host(self) -> list[Any]:
        """The outputs, the rows' sequences, and then the extras."""
        arrays, count = self._result.to_host(), 2 + len(self._names)
        if offsets := arrays[count:]:
            check_offsets(offsets, self._tokens, "cu_seqlens or a ragged argument")
        return arrays[:count]


def joined(arrays: Sequence[NDArray[Any]]) -> Array:
    """One flat array of all their elements."""
    return np.concatenate(arrays, axis=None, dtype=np.float64)


def joined_flags(
    flags: Sequence[NDArray[Any] | None], values: Sequence[NDArray[Any]]
) -> NDArray[np.bool_]:
    """Which of the joined `values` count. All do in a micro-batch whose flags are None."""
    pairs = zip(flags, values, strict=True)
    return joined([np.ones(v.size) if given is None else given for given, v in pairs]).astype(bool)


def batch_numbers(alike: Sequence[TensorMeasurement]) -> Indices:
    """For each row of their table, the position in `alike` of the measurement that it is from."""
    return np.arange(len(alike)).repeat([1 if e.sequences is None else e.sequences for e in alike])


def run_kernel(
    kernel: Kernel,
    grid: Grid,
    inputs: Sequence[Tensor],
    constants: Sequence[Any] = (),
    dtype: torch.dtype | None = None,
) -> KernelStats:
    """Run a kernel and reduce its planes, without waiting for the device.

    Args:
        inputs: Tensors shaped like `grid.mask`.
        constants: Further arguments of the kernel.
        dtype: What to compute in, if not the inputs' `precision`.
    """
    outputs = reduce(kernel, grid.counted, inputs, constants, dtype or precision(*inputs))
    return KernelStats(kernel, grid, outputs, {})


def by_plane(
    kernel: Kernel, device_outputs: NDArray[Any]
) -> tuple[dict[str, RowSummaries], dict[str, Array]]:
    """Each value's summaries and each flag's counts, with an entry per row of the grid."""
    outputs, get = device_outputs.astype(np.float64), kernel.layout.get
    counts = {name: get(outputs, "sum", name) for name in (*kernel.flags, "mask")}
    if not kernel.values:
        return {}, counts
    count, nonfinite = counts["valid"], counts["mask"] - counts["valid"]
    # These arrays are [values, rows].
    root_m2 = np.array([get(outputs, "root_m2", name) for name in kernel.values])
    low = np.array([get(outputs, "min", name) for name in kernel.values])
    high = _maxima(kernel, outputs, low).astype(device_outputs.dtype).astype(np.float64)
    low, high = np.where(count > 0, low, np.inf), np.where(count > 0, high, -np.inf)
    m2 = np.where(low >= high, 0.0, root_m2 * root_m2)
    values = {
        name: RowSummaries(count, get(outputs, "sum", name), m2[i], low[i], high[i], nonfinite)
        for i, name in enumerate(kernel.values)
    }
    return values, counts


def _maxima(kernel: Kernel, outputs: Array, minima: Array) -> Array:
    """Every value's maximum, `[values, rows]`: the device's, or derived from the range of `x`."""
    get, derived = kernel.layout.get, kernel.derived_maxima
    if not derived:
        return np.array([get(outputs, "max", name) for name in kernel.values])
    x_range = np.array([get(outputs, "min", "x"), get(outputs, "max", "x")])
    maxima = [
        derived[name](x_range).max(0) if name in derived else get(outputs, "max", name)
        for name in kernel.values
    ]
    # The host rounds differently from the device, yet a constant row must have max == min.
    return np.where(x_range[0] == x_range[1], minima, np.maximum(maxima, minima))

"""The results that wait on a device, inside `Stats`, until a thread reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.results import DeviceResult
from rlvitals.readings import Readings
from rlvitals.stats import Labellable
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Grid, check_offsets
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import Array, RowSummaries, SequenceTable


class TensorMeasurement(Labellable):
    """A measurement whose labels may be tensors too. A subclass adds `read`."""

    def __init__(self, source: str, sequences: int | None, result: DeviceResult) -> None:
        self.source, self.sequences, self._result = source, sequences, result

    @property
    def nbytes(self) -> int:
        return self._result.nbytes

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
        result = DeviceResult(outputs, grid.row_sequence, *extras.values(), *grid.offsets)
        super().__init__(kernel.name, grid.sequences, result)
        self.kernel, self._tokens, self._names = kernel, grid.tokens, tuple(extras)

    def read(self, labels: Labels | None = None) -> Readings:
        return to_readings(self.metrics(self.table()), labels)

    def metrics(self, table: SequenceTable) -> dict[str, RowSummaries]:
        return self.kernel.metrics(table)

    def table(self, part: NDArray[Any] | None = None) -> SequenceTable:
        """Wait for the device, and pool the rows of each sequence.

        Args:
            part: The kernel's outputs for only some of the tokens, to pool in place of the whole.
        """
        whole, row_sequence, *rest = self._result.to_host()
        outputs = whole if part is None else part
        extras = {name: rest.pop(0).ravel().astype(np.float64) for name in self._names}
        if offsets := rest:
            check_offsets(offsets, self._tokens, "cu_seqlens or a ragged argument")
        with np.errstate(over="ignore", invalid="ignore"):  # Huge values have no variance.
            values, counts = by_plane(self.kernel, outputs[..., 0])
            if row_sequence is not None:
                starts = np.flatnonzero(np.diff(row_sequence, prepend=-1))
                values = {name: rows.merged(starts) for name, rows in values.items()}
                counts = {name: np.add.reduceat(count, starts) for name, count in counts.items()}
        return SequenceTable(values, counts, extras)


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

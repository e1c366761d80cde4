"""A per-token kernel, and the small table with a row per sequence that it is reduced to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.kernels import Planes, Slots
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Grid, check_offsets
from rlvitals.tensors.engine.parcel import Parcel
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import Array, Rows, share

__all__ = ["Columns", "Kernel", "Planes", "Slots", "Table", "precision", "tabulate"]


class Columns(NamedTuple):
    """A table on the host, with a row per sequence.

    Attributes:
        values: The rows of each of the kernel's values.
        counts: The count of each of its flags, and of `mask`.
        notes: The per-sequence numbers that came along with it.
    """

    values: dict[str, Rows]
    counts: dict[str, Array]
    notes: dict[str, Array]

    def share(self, hits: Array, of: Array | None = None) -> Rows:
        """The share of `hits` in the `valid` tokens, or in `of`. The rest count as non-finite."""
        n = self.counts["valid"] if of is None else of
        return share(hits, n, self.counts["mask"] - n)


@dataclass(frozen=True, eq=False)
class Kernel:
    """What to compute per token, and what it means.

    Attributes:
        compute: `(slots, mask, *inputs, *constants) -> planes`, where `mask` is 0 or 1. It writes
            every plane into its slot, if it has one, and changes nothing else.
        metrics: Names the metrics, on the host.
        values: Planes to summarise. They are finite, and zero where the plane `valid` is.
        flags: Planes of 0 and 1 to count. If there are values, the first flag is `valid`.
        images: The last of the values, each as a monotone or convex function of the first. Its
            highest lies at one end of the first's range, so the device need not look for it.
        totals: Planes of which only each row's sum is wanted, on the device.
        peaks: Likewise for each row's highest value.
        scratch: Further slots, for intermediates.
        borrowed: Slots that are another slot's memory, which is idle while they are in use.
    """

    compute: Callable[..., Planes]
    metrics: Callable[[Columns], dict[str, Rows]]
    values: tuple[str, ...]
    flags: tuple[str, ...]
    images: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    scratch: tuple[str, ...] = ()
    borrowed: Mapping[str, str] = field(default_factory=dict)
    totals: tuple[str, ...] = ()
    peaks: tuple[str, ...] = ()

    def names(self) -> tuple[str, ...]:
        """The slots that have memory of their own, in its order."""
        return (*self.values, *self.flags, "mask", *self.totals, *self.peaks, *self.scratch)

    def sum_of(self, cells: Tensor, plane: str) -> Tensor:
        """Each row's sum of a value, a flag or a total, `[rows, 1]`."""
        if plane in self.totals:
            return cells[self.totals.index(plane) - len(self.totals) - len(self.peaks)]
        return cells[(self.values + self.flags).index(plane)]

    def peak_of(self, cells: Tensor, plane: str) -> Tensor:
        """Each row's highest of a peak or a value that is no image. An empty row's may be NaN."""
        if plane in self.peaks:
            return cells[self.peaks.index(plane) - len(self.peaks)]
        return cells[3 * len(self.values) + len(self.flags) + 1 + self.values.index(plane)]


class Table:
    """A kernel's result, which waits on its device. It is a `Part` of `Stats`."""

    __slots__ = ("_kernel", "_notes", "_parcel", "_tokens", "sequences")

    def __init__(
        self, kernel: Kernel, grid: Grid, cells: Tensor, notes: Mapping[str, Tensor]
    ) -> None:
        self._kernel = kernel
        self._tokens = grid.tokens
        self.sequences: int | None = grid.sequences
        self._notes = tuple(notes)
        copies = [note.to(precision(note), copy=True) for note in notes.values()]
        self._parcel = Parcel(cells, grid.owner, *copies, *grid.offsets)

    @property
    def nbytes(self) -> int:
        return self._parcel.nbytes

    def read(self, labels: Labels | None = None) -> Readings:
        return to_readings(self._kernel.metrics(self.columns()), labels)

    def columns(self) -> Columns:
        """Wait for the device, and pool the rows of each sequence."""
        cells, owner, *rest = self._parcel.open()
        notes = {name: rest.pop(0).astype(np.float64) for name in self._notes}
        if rest:
            check_offsets(rest, self._tokens, "cu_seqlens or a ragged argument")
        with np.errstate(over="ignore", invalid="ignore"):  # Huge values have no variance.
            values, counts = _unstack(self._kernel, cells[..., 0])
            if owner is not None:
                starts = np.flatnonzero(np.diff(owner, prepend=-1))
                values = {name: rows.merged(starts) for name, rows in values.items()}
                counts = {name: np.add.reduceat(count, starts) for name, count in counts.items()}
        return Columns(values, counts, notes)


def tabulate(
    kernel: Kernel,
    grid: Grid,
    inputs: Sequence[Tensor],
    constants: Sequence[Any] = (),
    dtype: torch.dtype | None = None,
    notes: Mapping[str, Tensor] | None = None,
) -> Table:
    """Run a kernel and reduce its planes.

    Args:
        inputs: Tensors shaped like `grid.mask`.
        constants: Further arguments of the kernel.
        dtype: What to compute in, if not the inputs' `precision`.
        notes: `[sequences]` tensors to copy into the table.
    """
    dtype = dtype or precision(*inputs)
    return Table(kernel, grid, reduce(kernel, grid.counted, inputs, constants, dtype), notes or {})


def precision(*inputs: Tensor) -> torch.dtype:
    """The dtype to compute in: float32, unless an input has more to lose."""
    return torch.float64 if torch.float64 in [each.dtype for each in inputs] else torch.float32


def _unstack(kernel: Kernel, found: NDArray[Any]) -> tuple[dict[str, Rows], dict[str, Array]]:
    cells = found.astype(np.float64)
    k, flags = len(kernel.values), (*kernel.flags, "mask")
    counts = dict(zip(flags, cells[k : k + len(flags)], strict=True))
    if not k:
        return {}, counts
    n = counts["valid"]
    roots, lows = cells[k + len(flags) : 3 * k + len(flags)].reshape(2, k, len(n))
    highs = _highs(kernel, lows, cells[3 * k + len(flags) :]).astype(found.dtype).astype(np.float64)
    lows, highs = np.where(n > 0, lows, np.inf), np.where(n > 0, highs, -np.inf)
    m2, nonfinite = np.where(lows >= highs, 0.0, roots * roots), counts["mask"] - n
    values = {
        name: Rows(n, cells[i], m2[i], lows[i], highs[i], nonfinite)
        for i, name in enumerate(kernel.values)
    }
    return values, counts


def _highs(kernel: Kernel, lows: Array, found: Array) -> Array:
    """The highest of every value: those that the device `found`, and then the images'."""
    known, ends = len(kernel.values) - len(kernel.images), np.array([lows[0], found[0]])
    highs = np.array([*found[:known], *[image(ends).max(0) for image in kernel.images.values()]])
    # The device's lows were rounded another way.
    return np.where(ends[0] == ends[1], lows, np.maximum(highs, lows))

"""Run a per-token kernel over a grid and reduce it, on the device, to a small table.

A kernel computes named planes, each shaped like the grid. Eagerly they are slices of one buffer,
which every chunk reuses and which one operator reduces as a whole. Under `torch.compile` there is
no buffer and no chunking, and the compiler fuses the same function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlvitals.readings import Readings
from rlvitals.tensors.breakdown import to_readings
from rlvitals.tensors.labels import Labels
from rlvitals.tensors.layouts import Grid, check_offsets
from rlvitals.tensors.parcel import Parcel
from rlvitals.tensors.rows import Array, Rows, share
from rlvitals.tensors.workspace import workspace

Slots = Mapping[str, Tensor | None]
"""Where a kernel writes each plane, with `out=`. None means a new tensor."""
Planes = dict[str, Tensor]

CPU_CHUNK = 2**16
"""Tokens per pass: the planes stay in cache, and each operator still pays for its call."""
DEVICE_CHUNK = 2**22
"""On an accelerator launches are the cost, so chunks only bound the memory."""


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


@dataclass(frozen=True)
class Kernel:
    """What to compute per token, and what it means.

    Attributes:
        compute: `(slots, mask, *inputs, *constants) -> planes`, where `mask` is 0 or 1. It writes
            every plane into its slot, if it has one, and changes nothing else.
        metrics: Names the metrics, on the host.
        values: Planes to summarise. They are finite, and zero where the plane `valid` is.
        flags: Planes of 0 and 1 to count. If there are values, the first flag is `valid`.
        scratch: Further slots, for intermediates.
        borrowed: Slots that are another slot's memory, which is idle while they are in use.
    """

    compute: Callable[..., Planes]
    metrics: Callable[[Columns], dict[str, Rows]]
    values: tuple[str, ...]
    flags: tuple[str, ...]
    scratch: tuple[str, ...] = ()
    borrowed: Mapping[str, str] = field(default_factory=dict)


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
            values, counts = _unstack(self._kernel, cells[..., 0].astype(np.float64))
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
    reduce = _reduce_fused if torch.compiler.is_compiling() else _reduce_in_chunks
    return Table(kernel, grid, reduce(kernel, grid.mask, inputs, constants, dtype), notes or {})


def precision(*inputs: Tensor) -> torch.dtype:
    """The dtype to compute in: float32, unless an input has more to lose."""
    return torch.float64 if torch.float64 in [each.dtype for each in inputs] else torch.float32


# Both reductions return cells `[columns, rows, 1]`: the sums of the values, the flags and the mask,
# then the values' lows, their highs, and the roots of their m2. Only the sums of an empty row mean
# anything. A token that does not count is given its row's mean, where it moves no other statistic.


def _reduce_in_chunks(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
) -> Tensor:
    rows, width = mask.shape
    limit = CPU_CHUNK * min(torch.get_num_threads(), 16) if mask.is_cpu else DEVICE_CHUNK
    step = max(1, limit // width)
    with torch.inference_mode():  # It skips autograd's bookkeeping, a good part of a small call.
        if rows <= step:
            return _reduce_chunk(kernel, mask, inputs, constants, dtype)
        chunks = zip(*[torch.split(each, step) for each in (mask, *inputs)], strict=True)
        cells = [_reduce_chunk(kernel, part, rest, constants, dtype) for part, *rest in chunks]
        return torch.cat(cells, 1)


def _reduce_chunk(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
) -> Tensor:
    names = (*kernel.values, *kernel.flags, "mask", *kernel.scratch)
    stack, planes = workspace(len(names), mask, dtype)
    slots = dict(zip(names, planes, strict=True))
    for name, lender in kernel.borrowed.items():
        slots[name] = slots[lender]
    # Bytes convert to floats several times as fast as bools do.
    mask = slots["mask"].copy_(mask.view(torch.uint8))
    inputs = [each if each.dtype == dtype else each.to(dtype) for each in inputs]
    kernel.compute(slots, mask, *inputs, *constants)

    k = len(kernel.values)
    sums = (stack[: -len(kernel.scratch)] if kernel.scratch else stack).sum(2, True)
    if not k:
        return sums
    values, means = stack[:k], sums[:k] / sums[k]
    torch.lerp(means, values, slots["valid"], out=values)
    lows, highs = values.amin(2, True), values.amax(2, True)
    return torch.cat((sums, lows, highs, torch.linalg.vector_norm(values.sub_(means), 2, 2, True)))


def _reduce_fused(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
) -> Tensor:
    slots = dict.fromkeys((*kernel.values, *kernel.flags, *kernel.scratch, *kernel.borrowed))
    mask = mask.to(dtype)
    planes = kernel.compute(slots, mask, *[each.to(dtype) for each in inputs], *constants)
    sums = [planes[name].sum(1, True) for name in (*kernel.values, *kernel.flags)]
    lows, highs, roots = [], [], []
    for index, name in enumerate(kernel.values):
        mean = sums[index] / sums[len(kernel.values)]
        filled = torch.where(planes["valid"] > 0, planes[name], mean)
        lows.append(filled.amin(1, True))
        highs.append(filled.amax(1, True))
        roots.append((filled - mean).square().sum(1, True).sqrt())
    return torch.stack([*sums, mask.sum(1, True), *lows, *highs, *roots])


def _unstack(kernel: Kernel, cells: Array) -> tuple[dict[str, Rows], dict[str, Array]]:
    k, flags = len(kernel.values), (*kernel.flags, "mask")
    counts = dict(zip(flags, cells[k : k + len(flags)], strict=True))
    if not k:
        return {}, counts
    n = counts["valid"]
    lows, highs, roots = cells[k + len(flags) :].reshape(3, k, len(n))
    lows, highs = np.where(n > 0, lows, np.inf), np.where(n > 0, highs, -np.inf)
    m2, nonfinite = np.where(lows < highs, roots * roots, 0.0), counts["mask"] - n
    values = {
        name: Rows(n, cells[i], m2[i], lows[i], highs[i], nonfinite)
        for i, name in enumerate(kernel.values)
    }
    return values, counts

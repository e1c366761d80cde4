"""Run a per-token kernel over a grid and reduce each row, on the device.

A kernel computes named planes, each shaped like the grid. Eagerly they are slices of one buffer,
which every chunk reuses and which one operator reduces as a whole. Under `torch.compile` there is
no buffer, and the compiler fuses the same function.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlvitals.histogram import BINS_PER_OCTAVE, HIGHEST_BIN, LOWEST_BIN
from rlvitals.tensors.engine import compiling
from rlvitals.tensors.engine.kernels import constant
from rlvitals.tensors.engine.workspace import workspace

if TYPE_CHECKING:
    from rlvitals.tensors.engine.table import Kernel

CPU_CHUNK = 2**17
"""Tokens per pass: the planes stay in cache, and each operator still pays for its call."""
DEVICE_CHUNK = 2**22
"""On an accelerator launches are the cost, so chunks only bound the memory."""
COMPILE_FROM = 2**16
"""With fewer tokens, calling a compiled kernel costs more than it saves."""
FINITE_BINS = HIGHEST_BIN - LOWEST_BIN

Copies = Sequence[tuple[str, Tensor]]
"""Planes to keep, each with the tensor that it is copied into."""
Tallies = Sequence[tuple[str, Tensor]]
"""Planes of scores, each with the `[FINITE_BINS]` integers that count every one of its places."""


def untracked() -> AbstractContextManager[Any]:
    """Skip autograd's bookkeeping, a good part of a small call. No caller may get its tensors."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode()


def reduce(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies = (),
    tallies: Tallies = (),
) -> Tensor:
    """Return cells `[columns, rows, 1]`.

    The columns are the sums of the values, the flags and the mask; then the roots of the
    values' m2, their lows, and the highs of those that are no images; then the totals and the
    peaks. An empty row's values have only a sum.
    """
    if torch.compiler.is_compiling():
        return _fused(kernel, mask, inputs, constants, dtype, copies, tallies)
    rows, width = mask.shape
    limit = CPU_CHUNK * min(torch.get_num_threads(), 16) if mask.is_cpu else DEVICE_CHUNK
    step = max(1, limit // width)
    with untracked():
        if rows * width >= COMPILE_FROM and compiling.wanted():
            cells = _compiled(kernel, mask, inputs, constants, dtype, copies, tallies)
            if cells is not None:
                return cells
        if rows <= step:
            return _eager(kernel, mask, inputs, constants, dtype, copies, tallies)
        chunks = []
        for start in range(0, rows, step):
            part = slice(start, start + step)
            given, kept = [each[part] for each in inputs], [(n, to[part]) for n, to in copies]
            chunks.append(_eager(kernel, mask[part], given, constants, dtype, kept, tallies))
        return torch.cat(chunks, 1)


def _compiled(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies,
    tallies: Tallies,
) -> Tensor | None:
    """Hide what would ask for another graph as batches change: views, and sizes of 1."""
    if 1 in mask.shape or mask.is_meta:
        return None
    plain = [each.contiguous().detach() for each in (mask, *inputs)]
    fused = compiling.compiled(_fused, (kernel.compute, kernel.names()))
    return fused(kernel, plain[0], plain[1:], constants, dtype, copies, tallies)


def _eager(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies,
    tallies: Tallies,
) -> Tensor:
    space = workspace(kernel, mask, dtype)
    slots = space.slots
    if mask.dtype == dtype:
        mask = torch.ne(mask, constant(0.0, mask), out=slots["mask"])
    else:  # Bytes convert to floats several times as fast as bools do.
        mask = slots["mask"].copy_(mask.bool().view(torch.uint8))
    inputs = [each if each.dtype == dtype else each.to(dtype) for each in inputs]
    _collect(kernel.compute(slots, mask, *inputs, *constants), copies, tallies)

    torch.sum(space.summed, 2, True, out=space.sums)
    if kernel.values:
        # A token that does not count is given its row's mean, where it moves no other statistic.
        values, means = space.values, torch.div(space.totals, space.counts, out=space.roots)
        torch.lerp(means, values, slots["valid"], out=values)
        torch.amin(values, 2, True, out=space.lows)
        torch.amax(space.peaked, 2, True, out=space.highs)
        torch.linalg.vector_norm(values.sub_(means), 2, 2, True, out=space.roots)
    for name, column in space.extras.items():
        (torch.sum if name in kernel.totals else torch.amax)(slots[name], 1, True, out=column)
    return space.cells.clone()


def _fused(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies,
    tallies: Tallies,
) -> Tensor:
    names = (*kernel.names(), *kernel.borrowed)
    mask = mask != 0
    inputs = [each.to(dtype) for each in inputs]
    planes = kernel.compute(dict.fromkeys(names), mask, *inputs, *constants)
    _collect(planes, copies, tallies)
    valid = planes["valid"] if kernel.values else mask
    # Integer and float64 sums need no compensation, whose code would depend on the row's length.
    flags = [*[planes[name] for name in kernel.flags], mask]
    counts = [each.int().sum(1, True, dtype=torch.int32) for each in flags]
    sums, roots, lows, highs = [], [], [], []
    for name in kernel.values:
        total, m2 = _moments(planes[name], valid, counts[0])
        sums.append(total)
        roots.append(m2.sqrt())
        lows.append(torch.where(valid, planes[name], math.inf).amin(1, True))
        if name not in kernel.images:
            highs.append(torch.where(valid, planes[name], -math.inf).amax(1, True))
    totals = [planes[name].sum(1, True) for name in kernel.totals]
    peaks = [planes[name].amax(1, True) for name in kernel.peaks]
    columns = (*sums, *counts, *roots, *lows, *highs, *totals, *peaks)
    return torch.stack([each.to(dtype) for each in columns])


def _moments(plane: Tensor, valid: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sum and m2."""
    if plane.dtype == torch.float64 or plane.is_mps:
        total = plane.sum(1, True)
        return total, torch.where(valid, plane - total / n, 0.0).square().sum(1, True)
    # Subtracting squares spares a second loop, and float64 has the digits to lose.
    wide = plane.double()
    total = wide.sum(1, True)
    return total, ((wide * wide).sum(1, True) - total * total / n).clamp(min=0)


def _collect(planes: Mapping[str, Tensor], copies: Copies, tallies: Tallies) -> None:
    for name, target in copies:
        target.copy_(planes[name])
    for name, counts in tallies:
        bins = _bins(planes[name]).flatten()
        # `bincount` would wait for the device, to learn the size of its result.
        counts.index_add_(0, bins, constant(1, counts).expand_as(bins))


def _bins(scores: Tensor) -> Tensor:
    """A float's exponent and first few mantissa bits are its bin, here counted from the lowest."""
    wide = scores.dtype == torch.float64
    bits, mantissa, bias = (torch.int64, 52, 1023) if wide else (torch.int32, 23, 127)
    raw = scores.view(bits)
    top = torch.bitwise_right_shift(raw, constant(mantissa - BINS_PER_OCTAVE.bit_length() + 1, raw))
    return top.sub_(constant(bias * BINS_PER_OCTAVE + LOWEST_BIN, raw)).clamp_(0, FINITE_BINS - 1)

"""Run a per-token kernel over a grid and reduce each row, on the device.

A kernel computes named planes, each shaped like the grid. Eagerly they are slices of one buffer,
which every chunk reuses and which one operator reduces as a whole. Under `torch.compile` there is
no buffer, and the compiler fuses the same function.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlvitals.detail import BINS_PER_OCTAVE, HIGHEST_BIN, LOWEST_BIN
from rlvitals.tensors.workspace import workspace

if TYPE_CHECKING:
    from rlvitals.tensors.table import Kernel

CPU_CHUNK = 2**16
"""Tokens per pass: the planes stay in cache, and each operator still pays for its call."""
DEVICE_CHUNK = 2**22
"""On an accelerator launches are the cost, so chunks only bound the memory."""
FINITE_BINS = HIGHEST_BIN - LOWEST_BIN

Copies = Sequence[tuple[str, Tensor]]
"""Planes to keep, each with the tensor that it is copied into."""
Tallies = Sequence[tuple[str, Tensor]]
"""Planes of scores, each with the `[FINITE_BINS]` integers that count every one of its places."""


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

    The columns are the sums of the values, the flags and the mask; then the values' lows, their
    highs and the roots of their m2; then the peaks. An empty row's values have only a sum.
    """
    if torch.compiler.is_compiling():
        return _fused(kernel, mask, inputs, constants, dtype, copies, tallies)
    rows, width = mask.shape
    limit = CPU_CHUNK * min(torch.get_num_threads(), 16) if mask.is_cpu else DEVICE_CHUNK
    step = max(1, limit // width)
    with torch.inference_mode():  # It skips autograd's bookkeeping, a good part of a small call.
        if rows <= step:
            return _eager(kernel, mask, inputs, constants, dtype, copies, tallies)
        cells = []
        for start in range(0, rows, step):
            part = slice(start, start + step)
            given, kept = [each[part] for each in inputs], [(n, to[part]) for n, to in copies]
            cells.append(_eager(kernel, mask[part], given, constants, dtype, kept, tallies))
        return torch.cat(cells, 1)


def _eager(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies,
    tallies: Tallies,
) -> Tensor:
    summed = (*kernel.values, *kernel.flags, "mask")
    names = (*summed, *kernel.peaks, *kernel.scratch)
    stack, planes = workspace(len(names), mask, dtype)
    slots = dict(zip(names, planes, strict=True))
    for name, lender in kernel.borrowed.items():
        slots[name] = slots[lender]
    if mask.dtype == dtype:
        mask = torch.ne(mask, 0, out=slots["mask"])
    else:  # Bytes convert to floats several times as fast as bools do.
        mask = slots["mask"].copy_(mask.bool().view(torch.uint8))
    inputs = [each if each.dtype == dtype else each.to(dtype) for each in inputs]
    _collect(kernel.compute(slots, mask, *inputs, *constants), copies, tallies)

    k = len(kernel.values)
    sums = (stack[: len(summed)] if len(summed) < len(names) else stack).sum(2, True)
    if not k:
        return sums
    # A token that does not count is given its row's mean, where it moves no other statistic.
    values, means = stack[:k], sums[:k] / sums[k]
    torch.lerp(means, values, slots["valid"], out=values)
    lows, highs = values.amin(2, True), values.amax(2, True)
    roots = torch.linalg.vector_norm(values.sub_(means), 2, 2, True)
    peaks = [slots[name].amax(1, True)[None] for name in kernel.peaks]
    return torch.cat((sums, lows, highs, roots, *peaks))


def _fused(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: Copies,
    tallies: Tallies,
) -> Tensor:
    names = (*kernel.values, *kernel.flags, *kernel.peaks, *kernel.scratch, *kernel.borrowed)
    mask = (mask != 0).to(dtype)
    inputs = [each.to(dtype) for each in inputs]
    planes = kernel.compute(dict.fromkeys(names), mask, *inputs, *constants)
    _collect(planes, copies, tallies)
    sums = [planes[name].sum(1, True) for name in (*kernel.values, *kernel.flags)]
    lows, highs, roots = [], [], []
    for index, name in enumerate(kernel.values):
        mean = sums[index] / sums[len(kernel.values)]
        filled = torch.where(planes["valid"] > 0, planes[name], mean)
        lows.append(filled.amin(1, True))
        highs.append(filled.amax(1, True))
        roots.append((filled - mean).square().sum(1, True).sqrt())
    peaks = [planes[name].amax(1, True) for name in kernel.peaks]
    return torch.stack([*sums, mask.sum(1, True), *lows, *highs, *roots, *peaks])


def _collect(planes: Mapping[str, Tensor], copies: Copies, tallies: Tallies) -> None:
    for name, target in copies:
        target.copy_(planes[name])
    for name, counts in tallies:
        bins = _bins(planes[name]).flatten()
        # `bincount` would wait for the device, to learn the size of its result.
        counts.index_add_(0, bins, counts.new_ones(()).expand_as(bins))


def _bins(scores: Tensor) -> Tensor:
    """A float's exponent and first few mantissa bits are its bin, here counted from the lowest."""
    wide = scores.dtype == torch.float64
    bits, mantissa, bias = (torch.int64, 52, 1023) if wide else (torch.int32, 23, 127)
    top = scores.view(bits) >> (mantissa - BINS_PER_OCTAVE.bit_length() + 1)
    return top.sub_(bias * BINS_PER_OCTAVE + LOWEST_BIN).clamp_(0, FINITE_BINS - 1)

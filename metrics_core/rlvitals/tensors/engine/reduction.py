"""Run a per-token kernel over a grid and reduce each row, on the device.

A kernel computes named planes, each shaped like the grid. Eagerly they are slices of one buffer,
which every chunk reuses and which one operator reduces as a whole. Under `torch.compile` there is
no buffer, and the compiler fuses the same function.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rlvitals.devices.placement import widest_float
from rlvitals.histogram import BINS_PER_OCTAVE, HIGHEST_BIN, LOWEST_BIN
from rlvitals.tensors.engine import compiling
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.memory import Statistic, workspace
from rlvitals.tensors.engine.operators import constant, operand

CPU_CHUNK = 2**16
"""Tokens per pass: the planes stay in cache, and each operator still pays for its call."""
DEVICE_CHUNK = 2**22
"""On an accelerator launches are the cost, so chunks only bound the memory."""
COMPILE_FROM = 2**16
"""With fewer tokens, calling a compiled kernel costs more than it saves."""
FINITE_BINS = HIGHEST_BIN - LOWEST_BIN
_BIN_BITS = BINS_PER_OCTAVE.bit_length() - 1

PlaneCopies = Sequence[tuple[str, Tensor]]
"""Planes to keep, each with the tensor that it is copied into."""
BinCounts = Sequence[tuple[str, Tensor]]
"""Planes of scores, each with the `[FINITE_BINS]` bin counts to add all its elements to."""


def untracked() -> AbstractContextManager[Any]:
    """Skip autograd's bookkeeping, which is much of a small call's time.

    Tensors made inside can't enter a backward pass, so they must never be returned to the user.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode()


def reduce(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: PlaneCopies = (),
    histograms: BinCounts = (),
) -> Tensor:
    """Run `kernel` in chunks of rows, and return its outputs for `kernel.layout.get` to read.

    Args:
        mask: `[rows, width]`, non-zero where a token counts. Each of `inputs` has that shape too.
        constants: Further arguments of the kernel.
        dtype: What to compute in.
    """
    if torch.compiler.is_compiling():
        return _fused(kernel, mask, inputs, constants, dtype, copies, histograms)
    rows, width = mask.shape
    limit = CPU_CHUNK * min(torch.get_num_threads(), 16) if mask.is_cpu else DEVICE_CHUNK
    step = max(1, limit // width)
    with untracked():
        if rows * width >= COMPILE_FROM and compiling.enabled():
            outputs = _compiled(kernel, mask, inputs, constants, dtype, copies, histograms)
            if outputs is not None:
                return outputs
        if rows <= step:
            return _eager(kernel, mask, inputs, constants, dtype, copies, histograms)
        chunks, step = [], math.ceil(rows / math.ceil(rows / step))  # Leave no small last chunk.
        for start in range(0, rows, step):
            part = slice(start, start + step)
            given, kept = [each[part] for each in inputs], [(n, to[part]) for n, to in copies]
            chunks.append(_eager(kernel, mask[part], given, constants, dtype, kept, histograms))
        return torch.cat(chunks, 1)


def reduce_stacked(
    kernel: Kernel, runs: Sequence[Sequence[Tensor]], constants: Sequence[Any], dtype: torch.dtype
) -> Sequence[Tensor]:
    """Do several calls of `reduce` as one, by concatenating their rows, to launch fewer operators.

    Each of `runs` has one call's mask, and then its inputs.
    """
    if len(runs) == 1:
        return [reduce(kernel, runs[0][0], runs[0][1:], constants, dtype)]
    # A CPU's autocast makes `cat` refuse the half-precision dtype that is not its own.
    with untracked(), torch.autocast("cpu", enabled=False):
        mask, *inputs = [torch.cat(column) for column in zip(*runs, strict=True)]
        outputs = reduce(kernel, mask, inputs, constants, dtype)
        by_run = outputs.view(len(outputs), len(runs), len(runs[0][0]), 1).transpose(0, 1)
        # One copy here spares each run a copy of its own on the way to the host.
        return by_run.contiguous().unbind()


def _compiled(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: PlaneCopies,
    histograms: BinCounts,
) -> Tensor | None:
    """Run the compiled kernel, or return None if it can't be used.

    Views and sizes of 1 would each make torch compile another graph, so it is given neither.
    """
    if 1 in mask.shape or mask.is_meta:
        return None
    plain = [each.contiguous().detach() for each in (mask, *inputs)]
    fused = compiling.compiled(_fused, (kernel.compute, kernel.layout.planes))
    return fused(kernel, plain[0], plain[1:], constants, dtype, copies, histograms)


def _eager(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: PlaneCopies,
    histograms: BinCounts,
) -> Tensor:
    space = workspace(kernel.layout, mask, dtype)
    slots = space.slots
    if mask.dtype == dtype or not mask.is_cpu:
        mask = torch.ne(mask, operand(0, mask), out=slots["mask"])
    else:  # Bytes convert to floats several times as fast as bools do.
        mask = slots["mask"].copy_(mask.bool().view(torch.uint8))
    inputs = [each if each.dtype == dtype else each.to(dtype) for each in inputs]
    _copy_and_count(kernel.compute(slots, mask, *inputs, *constants), copies, histograms)

    torch.sum(space.summed, 2, True, out=space.sums)
    if kernel.values:
        # The means borrow the memory of `root_m2`, which is written last.
        means = torch.div(space.value_sums, space.valid_counts, out=space.root_m2)
        # A token that does not count is given its row's mean, where it moves no other statistic.
        values = torch.lerp(means, space.values, slots["valid"], out=space.values)
        torch.amin(values, 2, True, out=space.minima)
        torch.amax(space.with_max, 2, True, out=space.maxima)
        torch.linalg.vector_norm(values.sub_(means), 2, 2, True, out=space.root_m2)
    for statistic, plane, output in space.extras:
        (torch.sum if statistic == "sum" else torch.amax)(plane, 1, True, out=output)
    return space.outputs.clone() if space.is_reused else space.outputs


def _fused(
    kernel: Kernel,
    mask: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Any],
    dtype: torch.dtype,
    copies: PlaneCopies,
    histograms: BinCounts,
) -> Tensor:
    """The same outputs as `_eager` gives, written for a compiler to fuse into one loop."""
    names = (*kernel.layout.planes, *kernel.aliases)
    mask = mask != 0
    inputs = [each.to(dtype) for each in inputs]
    planes = kernel.compute(dict.fromkeys(names), mask, *inputs, *constants)
    _copy_and_count(planes, copies, histograms)
    planes["mask"] = mask
    outputs: dict[Statistic, dict[str, Tensor]] = {"sum": {}, "root_m2": {}, "min": {}, "max": {}}
    for name in (*kernel.flags, "mask"):
        # Integer and float64 sums need no compensation, whose code would depend on the width.
        outputs["sum"][name] = planes[name].int().sum(1, True, dtype=torch.int32)
    for name in kernel.values:
        plane, valid = planes[name], planes["valid"]
        outputs["sum"][name], m2 = _moments(plane, valid, outputs["sum"]["valid"])
        outputs["root_m2"][name] = m2.sqrt()
        outputs["min"][name] = torch.where(valid, plane, math.inf).amin(1, True)
        if name not in kernel.derived_maxima:
            outputs["max"][name] = torch.where(valid, plane, -math.inf).amax(1, True)
    for statistic, name in kernel.extra_outputs:
        reduction = torch.sum if statistic == "sum" else torch.amax
        outputs[statistic][name] = reduction(planes[name], 1, True)
    return kernel.layout.stack(outputs, dtype)


def _moments(plane: Tensor, valid: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sum and m2."""
    if plane.dtype == widest_float(plane.device):
        total = plane.sum(1, True)
        return total, torch.where(valid, plane - total / n, 0.0).square().sum(1, True)
    # Subtracting squares spares a second loop, and float64 has the digits to lose.
    wide = plane.double()
    total = wide.sum(1, True)
    return total, ((wide * wide).sum(1, True) - total * total / n).clamp(min=0)


def _copy_and_count(
    planes: Mapping[str, Tensor], copies: PlaneCopies, histograms: BinCounts
) -> None:
    for name, target in copies:
        target.copy_(planes[name])
    for name, counts in histograms:
        bins = _bins(planes[name]).flatten()
        # `bincount` would wait for the device, to learn the size of its result.
        counts.index_add_(0, bins, constant(1, counts).expand_as(bins))


def _bins(scores: Tensor) -> Tensor:
    """A float's exponent and first few mantissa bits are its bin, here counted from the lowest."""
    wide = scores.dtype == torch.float64
    bits, mantissa, bias = (torch.int64, 52, 1023) if wide else (torch.int32, 23, 127)
    raw = scores.view(bits)
    top = torch.bitwise_right_shift(raw, operand(mantissa - _BIN_BITS, raw))
    return top.sub_(operand(bias * BINS_PER_OCTAVE + LOWEST_BIN, raw)).clamp_(0, FINITE_BINS - 1)

"""Measure a whole micro-batch in few launches, for the trainers' integrations.

An accelerator takes about as long to start an operator as to run it on a micro-batch. So the three
log-ratios go through one kernel together, and so do all values that only need summarising. The
results are those of the public functions, called one by one.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from rlvitals.devices.placement import widest_float
from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.layouts import Tokens
from rlvitals.tensors.engine.measurements import KernelStats
from rlvitals.tensors.engine.metrics.given import as_given
from rlvitals.tensors.engine.metrics.lag import with_lag
from rlvitals.tensors.engine.metrics.mismatch import MISMATCH, add_mismatch_planes
from rlvitals.tensors.engine.metrics.policy import REFERENCE, ClipBounds, drift_kernel, drift_stats
from rlvitals.tensors.engine.operators import Planes, Slots, precision
from rlvitals.tensors.engine.reduction import reduce_stacked


class LogRatio(NamedTuple):
    """`logp - other`, over the tokens of `mask`. All three are shaped like the grid."""

    mask: Tensor
    logp: Tensor
    other: Tensor


def measure_log_ratios(
    grid: Grid,
    drift: LogRatio,
    reference: LogRatio | None,
    mismatch: LogRatio | None,
    *,
    advantages: Tensor | None,
    bounds: ClipBounds,
    level: str,
    lag: Tokens | float | None,
) -> Stats:
    """`policy_stats` of `drift` and `reference`, and `mismatch_stats` of `mismatch`."""
    kernel = drift_kernel(bounds, level, advantages is not None)
    kernel = kernel if mismatch is None else _with_mismatch(kernel)
    ratios = [each for each in (drift, reference, mismatch) if each is not None]
    more = () if advantages is None else (advantages,)
    dtype = precision(*[logp for each in ratios for logp in (each.logp, each.other)])
    outputs = reduce_stacked(kernel, [(*each, *more) for each in ratios], (bounds,), dtype)

    stats = Stats(drift_stats(kernel, grid, outputs[0], {}, bounds, level))
    if reference is not None:
        stats += Stats(KernelStats(_read_as(REFERENCE, kernel), grid, outputs[1], {}))
    if mismatch is None:
        return stats
    measured = KernelStats(_read_as(MISMATCH, kernel), grid, outputs[-1], {})
    if lag is None:
        return Stats(measured) + stats
    return with_lag(measured, lag, grid, (mismatch.logp, mismatch.other, *more), (bounds,)) + stats


def measure_values(grid: Grid, values: Mapping[str, tuple[Tensor, Tensor]]) -> Stats:
    """What `measure` gives for each name's mask and values, which are shaped like the grid."""
    if not values:
        return Stats()
    kernels = [as_given(name) for name in values]  # They differ only in what they name.
    outputs = reduce_stacked(kernels[0], list(values.values()), (), widest_float(grid.device))
    pairs = zip(kernels, outputs, strict=True)
    return Stats(*[KernelStats(kernel, grid, own, {}) for kernel, own in pairs])


@lru_cache
def _with_mismatch(drift: Kernel) -> Kernel:
    """The kernel that computes the planes of both."""
    return replace(
        drift,
        compute=partial(_drift_and_mismatch, drift.compute),
        values=tuple(dict.fromkeys(drift.values + MISMATCH.values)),
        flags=tuple(dict.fromkeys(drift.flags + MISMATCH.flags)),
        derived_maxima={**drift.derived_maxima, **MISMATCH.derived_maxima},
        aliases={**drift.aliases, "unclamped": MISMATCH.aliases["unclamped"]},
    )


def _drift_and_mismatch(drift: Any, slots: Slots, *arguments: Any) -> Planes:
    return add_mismatch_planes(slots, drift(slots, *arguments))


@lru_cache
def _read_as(wanted: Kernel, ran: Kernel) -> Kernel:
    """Take the metrics of one kernel from the outputs of another, which has all its planes."""
    return replace(ran, name=wanted.name, metrics=wanted.metrics)

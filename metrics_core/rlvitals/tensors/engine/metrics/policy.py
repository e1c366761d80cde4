"""Policy drift and PPO's clipping. Here the plane `x` is `logp - old_logp`."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.layouts import Unpacked
from rlvitals.tensors.engine.measurements import KernelStats
from rlvitals.tensors.engine.metrics.given import as_given
from rlvitals.tensors.engine.operators import (
    Planes,
    Slots,
    flag,
    host_k2,
    host_k3,
    log_ratio,
    precision,
    zero_or_nan,
)
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import Array, RowSummaries, SequenceTable


class ClipBounds(NamedTuple):
    """The clips as bounds on `x`, which is known more precisely than the ratio."""

    low: float
    high: float
    dual: float | None


def _drift(
    slots: Slots, mask: Tensor, logp: Tensor, old_logp: Tensor, bounds: ClipBounds
) -> Planes:
    """`slots` says which flags the kernel counts."""
    planes = log_ratio(slots, mask, logp, old_logp)
    planes["ratio"] = torch.mul(planes["ratio"], planes["valid"], out=slots["ratio"])
    if "above" in slots:  # The band holds 0, so a token that does not count is never outside it.
        planes["above"] = flag(torch.gt, planes["x"], bounds.high, slots["above"])
        planes["below"] = flag(torch.lt, planes["x"], bounds.low, slots["below"])
    if "above_dual" in slots and bounds.dual is not None:
        planes["above_dual"] = flag(torch.gt, planes["x"], bounds.dual, slots["above_dual"])
    return planes


def _clipping(
    slots: Slots,
    mask: Tensor,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    bounds: ClipBounds,
) -> Planes:
    """With an advantage per token, count the tokens of each sign that a clip binds on."""
    planes = _drift(slots, mask, logp, old_logp, bounds)
    # Comparisons with NaN are false, so a token without a finite advantage sets no flag.
    zero = zero_or_nan(advantages, slots["has_advantage"])
    for name, sign, among in _SIGNED_FLAGS:
        if name in slots:
            planes[name] = sign(advantages, zero, out=slots[name]).mul_(planes[among])
    planes["has_advantage"] = torch.lt(zero, planes["valid"], out=slots["has_advantage"])
    return planes


# Each flag marks the tokens of another flag whose advantage is above, or below, zero.
_SIGNED_FLAGS = (
    ("clipped_high", torch.gt, "above"),
    ("clipped_low", torch.lt, "below"),
    ("clipped_dual", torch.lt, "above_dual"),
    ("positive", torch.gt, "valid"),
    ("negative", torch.lt, "valid"),
)


def _policy_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    counts = table.counts
    if "advantage" in table.extras:
        counts = counts | _clipped_by_sequence(counts, table.extras["advantage"])
    metrics = {
        "approxkl": table.values["k2"],
        "policy_k1": table.values["x"].negated(),
        "policy_k3": table.values["k3"],
        "ratio": table.values["ratio"],
        "ratio_outside_fraction": table.fraction(counts["above"] + counts["below"]),
    }
    if "has_advantage" not in counts:
        return metrics
    high, low = counts["clipped_high"], counts["clipped_low"]
    clipped = {"clipfrac": high + low, "clipfrac_high": high, "clipfrac_low": low}
    if "clipped_dual" in counts:
        clipped["clipfrac_dual"] = counts["clipped_dual"]
    return metrics | {
        name: table.fraction(hits, counts["has_advantage"]) for name, hits in clipped.items()
    }


def _clipped_by_sequence(counts: dict[str, Array], advantage: Array) -> dict[str, Array]:
    """With one advantage per sequence, the host can tell what was clipped from the ratios alone."""
    known = np.isfinite(advantage)
    positive, negative = known & (advantage > 0), known & (advantage < 0)
    clipped = {
        "has_advantage": counts["valid"] * known,
        "clipped_high": counts["above"] * positive,
        "clipped_low": counts["below"] * negative,
    }
    if "above_dual" in counts:
        clipped["clipped_dual"] = counts["above_dual"] * negative
    return clipped


class SequenceRatioStats(KernelStats):
    """Clips as GSPO does: by `e^mean(x)`, the geometric mean of each sequence's ratios."""

    def __init__(
        self,
        kernel: Kernel,
        grid: Grid,
        outputs: Tensor,
        extras: Mapping[str, Tensor],
        bounds: ClipBounds,
    ) -> None:
        super().__init__(kernel, grid, outputs, extras)
        self._bounds = bounds

    @property
    def kind(self) -> Hashable:
        return super().kind, self._bounds

    def metrics(self, table: SequenceTable) -> dict[str, RowSummaries]:
        counts, bounds = dict(table.counts), self._bounds
        mean = table.values["x"].total / np.maximum(counts["valid"], 1)
        sides = [
            ("above", mean > bounds.high, "clipped_high", "positive"),
            ("below", mean < bounds.low, "clipped_low", "negative"),
        ]
        if bounds.dual is not None:
            sides.append(("above_dual", mean > bounds.dual, "clipped_dual", "negative"))
        for side, is_beyond, clipped, sign in sides:
            counts[side] = counts["valid"] * is_beyond
            if sign in counts:
                counts[clipped] = counts[sign] * is_beyond
        return super().metrics(table._replace(counts=counts))


def measure_drift(
    grid: Grid,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Unpacked | None,
    bounds: ClipBounds,
    level: str,
) -> KernelStats:
    """Run the kernel that counts just what these arguments need."""
    inputs, extras = [logp, old_logp], {}
    if advantages is not None and grid.is_per_token(advantages):
        inputs.append(grid.per_token(advantages))
    elif advantages is not None:
        per_sequence = grid.per_sequence(advantages)
        extras["advantage"] = per_sequence.to(precision(per_sequence), copy=True)
    kernel = drift_kernel(bounds, level, len(inputs) == 3)
    outputs = reduce(kernel, grid.counted, inputs, (bounds,), precision(logp, old_logp))
    return drift_stats(kernel, grid, outputs, extras, bounds, level)


def drift_kernel(bounds: ClipBounds, level: str, reads_advantages: bool) -> Kernel:
    """Its inputs are `logp`, `old_logp` and, if it reads them, an advantage per token."""
    drift, clipping = _KERNELS["dual" if level == "token" and bounds.dual is not None else level]
    return clipping if reads_advantages else drift


def drift_stats(
    kernel: Kernel,
    grid: Grid,
    outputs: Tensor,
    extras: Mapping[str, Tensor],
    bounds: ClipBounds,
    level: str,
) -> KernelStats:
    if level == "sequence":
        return SequenceRatioStats(kernel, grid, outputs, extras, bounds)
    return KernelStats(kernel, grid, outputs, extras)


def _reference_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return {"ref_k3": table.values["k3"]}


def _kernels(ratio_flags: tuple[str, ...], signed_flags: tuple[str, ...]) -> tuple[Kernel, Kernel]:
    """The kernel that reads no advantages, and the one that reads an advantage per token."""
    idle = {"series": "above", "near_zero": "below"} if ratio_flags else {}
    drift = Kernel(
        "policy_stats",
        _drift,
        _policy_metrics,
        values=("x", "ratio", "k2", "k3"),
        derived_maxima={"ratio": np.exp, "k2": host_k2, "k3": host_k3},
        flags=("valid", *ratio_flags),
        scratch=() if idle else ("series", "near_zero"),
        aliases={"unclamped": "x", **idle},
    )
    flags = (*drift.flags, "has_advantage", *signed_flags)
    return drift, replace(drift, compute=_clipping, flags=flags)


_KERNELS = {
    "token": _kernels(("above", "below"), ("clipped_high", "clipped_low")),
    "dual": _kernels(
        ("above", "below", "above_dual"), ("clipped_high", "clipped_low", "clipped_dual")
    ),
    "sequence": _kernels((), ("positive", "negative")),
}
REFERENCE = Kernel(
    "policy_stats(ref_logp=...)",
    log_ratio,
    _reference_metrics,
    values=("k3",),
    flags=("valid",),
    scratch=("x", "k2", "series"),
    aliases={"unclamped": "x", "ratio": "k3", "near_zero": "x"},
)
ENTROPY = replace(as_given("entropy"), name="policy_stats(entropy=...)")

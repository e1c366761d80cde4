"""Policy drift and PPO's clipping. Here the plane `x` is `logp - old_logp`."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.metrics.given import as_given
from rlvitals.tensors.engine.operators import (
    Planes,
    Slots,
    flag,
    host_k2,
    host_k3,
    log_ratio,
    zero_or_nan,
)
from rlvitals.tensors.engine.rows import Array, RowSummaries, SequenceTable


def _drift(
    slots: Slots, mask: Tensor, logp: Tensor, old_logp: Tensor, low: float, high: float
) -> Planes:
    planes = log_ratio(slots, mask, logp, old_logp)
    planes["ratio"] = torch.mul(planes["ratio"], planes["valid"], out=slots["ratio"])
    # The band holds 0, so a token that does not count is never outside it.
    planes["above"] = flag(torch.gt, planes["x"], high, slots["above"])
    planes["below"] = flag(torch.lt, planes["x"], low, slots["below"])
    return planes


def _clipping(
    slots: Slots,
    mask: Tensor,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    low: float,
    high: float,
) -> Planes:
    planes = _drift(slots, mask, logp, old_logp, low, high)
    # Comparisons with NaN are false, so a token without a finite advantage sets no flag.
    zero = zero_or_nan(advantages, slots["has_advantage"])
    planes["clipped_high"] = torch.gt(advantages, zero, out=slots["clipped_high"]).mul_(
        planes["above"]
    )
    planes["clipped_low"] = torch.lt(advantages, zero, out=slots["clipped_low"]).mul_(
        planes["below"]
    )
    planes["has_advantage"] = torch.lt(zero, planes["valid"], out=slots["has_advantage"])
    return planes


def _drift_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return {
        "approxkl": table.values["k2"],
        "policy_k1": table.values["x"].negated(),
        "policy_k3": table.values["k3"],
        "ratio": table.values["ratio"],
        "ratio_outside_fraction": table.fraction(table.counts["above"] + table.counts["below"]),
    }


def _token_clipping_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    counts = table.counts
    return _clipping_metrics(
        table, counts["clipped_high"], counts["clipped_low"], counts["has_advantage"]
    )


def _sequence_clipping_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    counts, advantage = table.counts, table.extras["advantage"]
    has_advantage = np.isfinite(advantage)
    high = counts["above"] * (has_advantage & (advantage > 0))
    low = counts["below"] * (has_advantage & (advantage < 0))
    return _clipping_metrics(table, high, low, counts["valid"] * has_advantage)


def _clipping_metrics(
    table: SequenceTable, high: Array, low: Array, has_advantage: Array
) -> dict[str, RowSummaries]:
    return _drift_metrics(table) | {
        "clipfrac": table.fraction(high + low, has_advantage),
        "clipfrac_high": table.fraction(high, has_advantage),
        "clipfrac_low": table.fraction(low, has_advantage),
    }


def _reference_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return {"ref_k3": table.values["k3"]}


DRIFT = Kernel(
    "policy_stats",
    _drift,
    _drift_metrics,
    values=("x", "ratio", "k2", "k3"),
    derived_maxima={"ratio": np.exp, "k2": host_k2, "k3": host_k3},
    flags=("valid", "above", "below"),
    aliases={"unclamped": "x", "series": "above", "near_zero": "below"},
)
# With one advantage per sequence, the host can tell what was clipped from `above` and `below`.
SEQUENCE_CLIPPING = replace(DRIFT, metrics=_sequence_clipping_metrics)
TOKEN_CLIPPING = replace(
    DRIFT,
    compute=_clipping,
    metrics=_token_clipping_metrics,
    flags=(*DRIFT.flags, "has_advantage", "clipped_high", "clipped_low"),
)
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

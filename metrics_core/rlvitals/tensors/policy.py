"""How far the policy has drifted from the one that the batch was scored with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from rlvitals.stats import Stats
from rlvitals.tensors.engine.kernels import flag, host_k2, host_k3, log_ratio, zero_or_nan
from rlvitals.tensors.engine.layouts import Grid, Offsets, Tokens, unpack
from rlvitals.tensors.engine.rows import Array, Rows
from rlvitals.tensors.engine.table import Columns, Kernel, Planes, Slots, precision, tabulate
from rlvitals.tensors.measure import as_given


def policy_stats(
    logp: Tokens,
    old_logp: Tokens,
    mask: Tokens,
    *,
    advantages: Tokens | float | None = None,
    clip: float | Sequence[float] = 0.2,
    entropy: Tokens | None = None,
    ref_logp: Tokens | None = None,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Measure policy drift, from `d = logp - old_logp` and the ratio `r = e^d`.

    Args:
        logp: The current policy's log-probs of the sampled tokens: padded `[sequences, tokens]`,
            packed 1-D, a list of 1-D tensors, or jagged.
        old_logp: Those of the policy that the batch was scored with, in the same layout.
        mask: Non-zero where a token counts.
        advantages: Per token or per sequence. Adds `clipfrac`, `clipfrac_high` and `clipfrac_low`.
        clip: PPO's band is `[1 - low, 1 + high]`. Give `(low, high)`, or one number for both.
        entropy: Per token. Adds `entropy`.
        ref_logp: The reference policy's log-probs. Adds `ref_k3`.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.

    Returns:
        `approxkl`, `policy_k1`, `policy_k3`, `ratio` and `ratio_outside_fraction`, and the above.
    """
    band = _log_band(clip)
    first = unpack("logp", logp)
    grid = Grid(first, unpack("mask", mask), cu_seqlens)
    new, old = grid.per_token(first), grid.per_token(unpack("old_logp", old_logp))
    if advantages is None:
        tables = [tabulate(_DRIFT, grid, (new, old), band)]
    elif grid.is_per_token(given := unpack("advantages", advantages)):
        inputs = new, old, grid.per_token(given)
        tables = [tabulate(_TOKEN_CLIPPING, grid, inputs, band, precision(new, old))]
    else:
        notes = {"advantage": grid.per_sequence(given)}
        tables = [tabulate(_SEQUENCE_CLIPPING, grid, (new, old), band, notes=notes)]
    if entropy is not None:
        tables.append(tabulate(_ENTROPY, grid, [grid.per_token(unpack("entropy", entropy))]))
    if ref_logp is not None:
        reference = grid.per_token(unpack("ref_logp", ref_logp))
        tables.append(tabulate(_REFERENCE, grid, (reference, new)))
    return Stats(*tables)


def _log_band(clip: float | Sequence[float]) -> tuple[float, float]:
    """The clip band as bounds on `d`, which is known more precisely than `r`."""
    pair = clip if isinstance(clip, Sequence) else (clip, clip)
    if len(pair) != 2 or not all(isinstance(e, (float, Real)) and e >= 0 for e in pair):
        raise ValueError(
            f"clip is {clip!r}. Give the band's distance from 1 as a number that is not "
            "negative, such as 0.2, or as (low, high), such as (0.2, 0.28)."
        )
    low, high = pair
    return math.log1p(-low) if low < 1 else -math.inf, math.log1p(high)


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
    zero = zero_or_nan(advantages, slots["scored"])
    planes["high"] = torch.gt(advantages, zero, out=slots["high"]).mul_(planes["above"])
    planes["low"] = torch.lt(advantages, zero, out=slots["low"]).mul_(planes["below"])
    planes["scored"] = torch.lt(zero, planes["valid"], out=slots["scored"])
    return planes


def _drift_metrics(columns: Columns) -> dict[str, Rows]:
    return {
        "approxkl": columns.values["k2"],
        "policy_k1": columns.values["x"].negated(),
        "policy_k3": columns.values["k3"],
        "ratio": columns.values["ratio"],
        "ratio_outside_fraction": columns.share(columns.counts["above"] + columns.counts["below"]),
    }


def _token_clipping_metrics(columns: Columns) -> dict[str, Rows]:
    counts = columns.counts
    return _clipping_metrics(columns, counts["high"], counts["low"], counts["scored"])


def _sequence_clipping_metrics(columns: Columns) -> dict[str, Rows]:
    counts, advantage = columns.counts, columns.notes["advantage"]
    scored = np.isfinite(advantage)
    high = counts["above"] * (scored & (advantage > 0))
    low = counts["below"] * (scored & (advantage < 0))
    return _clipping_metrics(columns, high, low, counts["valid"] * scored)


def _clipping_metrics(columns: Columns, high: Array, low: Array, scored: Array) -> dict[str, Rows]:
    return _drift_metrics(columns) | {
        "clipfrac": columns.share(high + low, scored),
        "clipfrac_high": columns.share(high, scored),
        "clipfrac_low": columns.share(low, scored),
    }


def _reference_metrics(columns: Columns) -> dict[str, Rows]:
    return {"ref_k3": columns.values["k3"]}


_DRIFT = Kernel(
    _drift,
    _drift_metrics,
    values=("x", "ratio", "k2", "k3"),
    images={"ratio": np.exp, "k2": host_k2, "k3": host_k3},
    flags=("valid", "above", "below"),
    borrowed={"unclamped": "x", "series": "above", "near": "below"},
)
_SEQUENCE_CLIPPING = replace(_DRIFT, metrics=_sequence_clipping_metrics)
_TOKEN_CLIPPING = replace(
    _DRIFT,
    compute=_clipping,
    metrics=_token_clipping_metrics,
    flags=(*_DRIFT.flags, "scored", "high", "low"),
)
_REFERENCE = Kernel(
    log_ratio,
    _reference_metrics,
    values=("k3",),
    flags=("valid",),
    scratch=("x", "k2", "series"),
    borrowed={"unclamped": "x", "ratio": "k3", "near": "x"},
)
_ENTROPY = as_given("entropy")

"""Importance weights and rejection, with their statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlvitals.catalog import LOG_RATIO_LIMIT
from rlvitals.corrections.config import Correction
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.stats import Stats
from rlvitals.tensors.engine.groups import Groups, group_index
from rlvitals.tensors.engine.kernels import constant
from rlvitals.tensors.engine.layouts import Grid, Offsets, Tokens, repack, unpack
from rlvitals.tensors.engine.plan import Plan, Rule, Weighing, log_bound, plan_of
from rlvitals.tensors.engine.reduction import FINITE_BINS, reduce, untracked
from rlvitals.tensors.engine.table import Table, precision
from rlvitals.tensors.engine.verdicts import Verdicts
from rlvitals.tensors.measure import measure


@dataclass(frozen=True, eq=False)
class Corrected:
    """The result of `correct`. Both tensors have the layout of `logp`, so they may be lists.

    Attributes:
        weights: Detached, in float32 or float64. Rejection does not change them.
        mask: 1 where a token is kept, in the dtype of the caller's mask.
        stats: Mismatch, rejection and weights, all measured before rejection.
    """

    weights: Any
    mask: Any
    stats: Stats


def correct(
    logp: Tokens,
    rollout_logp: Tokens,
    mask: Tokens,
    correction: Correction,
    *,
    groups: Groups | None = None,
    token_kl: Tokens | None = None,
    cu_seqlens: Offsets | None = None,
) -> Corrected:
    """Weigh and reject tokens by `x = logp - rollout_logp`, without waiting for the device.

    A token whose `x` is not finite is rejected, has weight 0 and enters no criterion, except that
    ±∞ trips `veto` and -∞ trips `veto_low`.

    Args:
        logp: The trainer's log-probs of the sampled tokens: padded `[sequences, tokens]`, packed
            1-D, a list of 1-D tensors, or jagged.
        rollout_logp: The sampler's, in the same layout.
        mask: Non-zero where a token counts.
        correction: The weights and the rejection criteria.
        groups: An id per sequence, for the `group_*` criteria. A group must be whole in one call.
        token_kl: Per token, from `exact_kl`, for `seq_max_kl` and `seq_mean_kl`. They reject a
            sequence in which it is not finite.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.
    """
    if not isinstance(correction, Correction):
        raise TypeError(
            f"correction is a {type(correction).__name__}. Pass Correction(weights=..., "
            "reject=[...]), or Correction.preset(name)."
        )
    plan = plan_of(correction)
    first, flags = unpack("logp", logp), unpack("mask", mask)
    grid = Grid(first, flags, cu_seqlens)
    inputs = [grid.per_token(first), grid.per_token(unpack("rollout_logp", rollout_logp))]
    dtype = precision(*inputs)
    index = _extras(plan, grid, inputs, groups, token_kl)

    # Made outside `untracked`, so that autograd may save them.
    weights = torch.empty_like(grid.counted, dtype=dtype, memory_format=torch.contiguous_format)
    kept = torch.empty_like(weights, dtype=flags.data.dtype)
    with untracked():
        stats = _fill(plan, grid, inputs, index, weights, kept)
    return Corrected(repack(grid.restore(weights), logp), repack(grid.restore(kept), logp), stats)


def weight_stats(weights: Tensor, mask: Tensor, *, cu_seqlens: Offsets | None = None) -> Stats:
    """Measure a trainer's own importance weights, over the same tokens as `correct` does.

    Args:
        weights: Per token, after truncation and normalising, but not zeroed by rejection.
        mask: Non-zero where a token counted before rejection, in the same layout.
        cu_seqlens: For packed tensors, 0 and then each sequence's end.

    Returns:
        `is_weight`, from which `effective_sample_size` is derived, and `zero_weight_fraction`.
    """
    values = {"is_weight": weights, "zero_weight_fraction": weights == 0}
    return measure(values, mask, cu_seqlens=cu_seqlens)


def _fill(
    plan: Plan,
    grid: Grid,
    inputs: list[Tensor],
    groups: Tensor | None,
    weights: Tensor,
    kept: Tensor,
) -> Stats:
    """Write `weights` and `kept`: the kernel does its tokens, then each sequence scales its own."""
    copies = ("valid" if plan.per_token is None else "weight", weights), (plan.kept, kept)
    found = {rule.name: kept.new_zeros(FINITE_BINS, dtype=torch.int64) for rule in plan.by_token}
    tallies = [(rule.token_score, found[rule.name]) for rule in plan.by_token]
    constants = plan.by_token, plan.per_token
    cells = reduce(plan.kernel, grid.counted, inputs, constants, weights.dtype, copies, tallies)

    sequences = _Sequences(plan, grid, cells, groups)
    for rule in plan.by_sequence:
        found[rule.name] = value = sequences.value(rule)
        keeps = _within(value, rule.low, rule.high)
        found[f"{rule.name} keeps"] = keeps
        kept.mul_(grid.per_row(keeps))
    if plan.per_sequence is not None:
        found["weight"] = sequences.weights(plan.per_sequence)
        weights.mul_(grid.per_row(found["weight"]))
    if plan.normalize is True:
        found["divisor"] = sequences.mean_weight(found.get("weight"))
    elif plan.normalize:
        found["divisor"] = weights.new_full((), plan.normalize)
    if plan.normalize:
        weights.div_(found["divisor"])
    return Stats(Verdicts(plan, Table(plan.kernel, grid, cells, {}), found))


def _extras(
    plan: Plan, grid: Grid, inputs: list[Tensor], groups: Groups | None, token_kl: Tokens | None
) -> Tensor | None:
    """Add `token_kl` to `inputs` and return each sequence's group, if the rules need them."""
    index = None
    for rule in plan.by_sequence:
        if rule.unit == "group" and index is None:
            if groups is None:
                raise ValueError(f"{rule.name} needs groups. Pass groups=, an id per sequence.")
            index = group_index(groups, grid.sequences, grid.device)
        if CRITERIA[rule.name].plane == "kl" and len(inputs) == 2:
            if token_kl is None:
                raise ValueError(
                    f"{rule.name} needs token_kl. Pass token_kl=exact_kl(rollout_logits, logits)."
                )
            inputs.append(grid.per_token(unpack("token_kl", token_kl)))
    return index


def _within(value: Tensor, low: float, high: float) -> Tensor:
    return value <= constant(high, value) if low == -math.inf else value.clamp(low, high) == value


class _Sequences:
    """The per-sequence arithmetic that the mask and weights depend on, as `[sequences, 1]`."""

    def __init__(self, plan: Plan, grid: Grid, cells: Tensor, groups: Tensor | None) -> None:
        self._kernel, self._grid, self._cells, self._groups = plan.kernel, grid, cells, groups

    def value(self, rule: Rule) -> Tensor:
        """It may be NaN for a sequence without finite tokens, which has none to keep."""
        if rule.reduce == "max":
            return self._grid.sequence_peaks(self._kernel.peak_of(self._cells, rule.plane))
        total = self._sum(rule.plane)
        if rule.reduce == "sum":
            return total
        if rule.unit == "group":
            return self._over_group(total) / self._over_group(self._sum("valid"))
        return total / self._sum("valid")

    def weights(self, weighing: Weighing) -> Tensor:
        exponent = self._sum("x")
        if weighing.level == "geometric":
            exponent = exponent / self._sum("valid").clamp(min=1)
        exponent = exponent.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        if not weighing.zero:
            return exponent.exp().clamp(weighing.low, weighing.high)
        return exponent.exp() * _within(exponent, log_bound(weighing.low), log_bound(weighing.high))

    def mean_weight(self, weights: Tensor | None) -> Tensor:
        """Over the sequences that have `weights`, or else over tokens. 1 in place of 0."""
        counts = self._sum("valid")
        if weights is None:
            mean = self._sum("weight").sum() / counts.sum()
        else:
            mean = (weights * counts.sign()).sum() / counts.sign().sum()
        return torch.where(mean > 0, mean, 1.0)

    def _sum(self, plane: str) -> Tensor:
        return self._grid.sequence_sums(self._kernel.sum_of(self._cells, plane))

    def _over_group(self, values: Tensor) -> Tensor:
        assert self._groups is not None
        return torch.zeros_like(values).index_add_(0, self._groups, values)[self._groups]

"""The device's half of `correct`: run the kernel, then judge and weigh sequences and groups."""

import math

import torch
from torch import Tensor

from rlvitals.catalog import LOG_RATIO_LIMIT
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.groups import group_maxima, group_sums
from rlvitals.tensors.engine.metrics.correction import (
    CompiledCorrection,
    CompiledCriterion,
    CompiledWeights,
    log_bound,
    score_plane,
)
from rlvitals.tensors.engine.metrics.correction_shards import ShardCorrectionStats
from rlvitals.tensors.engine.metrics.correction_stats import CorrectionStats
from rlvitals.tensors.engine.operators import operand
from rlvitals.tensors.engine.reduction import FINITE_BINS, reduce
from rlvitals.tensors.engine.shards import ShardGroup


def apply_correction(
    correction: CompiledCorrection,
    grid: Grid,
    inputs: list[Tensor],
    groups: Tensor | None,
    weights: Tensor,
    kept: Tensor,
    shards: ShardGroup | None = None,
) -> CorrectionStats:
    """Write `weights` and `kept`, which are shaped like the grid, and return their statistics.

    Args:
        inputs: The trainer's and the sampler's log-probs, then `token_kl` if a criterion reads it.
        groups: Each sequence's group index, if a criterion needs it.
        shards: The ranks that hold the rest of each sequence, if it is cut.
    """
    kernel, token_criteria = correction.kernel, correction.token_criteria
    weight_plane = "valid" if correction.token_weights is None else "weight"
    copies = (weight_plane, weights), (correction.kept_flag, kept)
    results = {each.name: kept.new_zeros(FINITE_BINS, dtype=torch.int64) for each in token_criteria}
    histograms = [(score_plane(each), results[each.name]) for each in token_criteria]
    constants = token_criteria, correction.token_weights
    outputs = reduce(kernel, grid.counted, inputs, constants, weights.dtype, copies, histograms)

    whole = shards.whole_outputs(kernel.layout, grid, outputs) if shards else outputs
    sequences = _SequenceArithmetic(correction, None if shards else grid, whole)
    for each in correction.sequence_criteria:
        results[each.name] = value = sequences.value(each, groups if each.unit == "group" else None)
        results[each.kept_flag] = keeps = _within(value, each.low, each.high)
        kept.mul_(grid.per_row(keeps))
    if correction.sequence_weights is not None:
        results.update(sequences.weights(correction.sequence_weights))
        weights.mul_(grid.per_row(results["weight"]))
    if correction.normalize is True:
        results["divisor"] = sequences.mean_weight(results.get("weight"))
    elif correction.normalize:
        results["divisor"] = weights.new_full((), correction.normalize)
    if correction.normalize:
        weights.div_(results["divisor"])
    if shards:
        counts = shards.counts_sequences
        return ShardCorrectionStats(correction, grid, outputs, results, whole, counts)
    return CorrectionStats(correction, grid, outputs, results)


class _SequenceArithmetic:
    """What the mask and the weights need of each sequence, as `[sequences, 1]`.

    `outputs` has the rows of `grid`, or without a grid, one row for each sequence.
    """

    def __init__(self, correction: CompiledCorrection, grid: Grid | None, outputs: Tensor) -> None:
        self._layout, self._grid, self._outputs = correction.kernel.layout, grid, outputs
        self._sums = None if grid and grid.row_sequence is not None else outputs

    def value(self, criterion: CompiledCriterion, groups: Tensor | None) -> Tensor:
        """The value of each sequence or, given `groups`, of its group.

        It may be NaN for a sequence without finite tokens, which has none to keep.
        """
        if criterion.reduce == "max":
            rows = self._layout.get(self._outputs, "max", criterion.plane)
            maxima = self._grid.sequence_maxima(rows) if self._grid else rows
            return maxima if groups is None else group_maxima(maxima[:, 0], groups)[:, None]
        total = self._sum(criterion.plane, groups)
        return total if criterion.reduce == "sum" else total / self._sum("valid", groups)

    def weights(self, weights: CompiledWeights) -> dict[str, Tensor]:
        """Each `weight`, and whether it was `within_bounds` before they were applied.

        It is `e^sum(x)`, or `e^mean(x)` at the level `geometric`.
        """
        exponent = self._sum("x")
        if weights.level == "geometric":
            exponent = exponent / self._sum("valid").clamp(min=1)
        exponent = exponent.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        ratio = exponent.exp()
        if not weights.is_bounded:
            return {"weight": ratio}
        within = _within(exponent, log_bound(weights.low), log_bound(weights.high))
        weight = ratio * within if weights.zero_outside else ratio.clamp(weights.low, weights.high)
        return {"weight": weight, "within_bounds": within}

    def mean_weight(self, sequence_weights: Tensor | None) -> Tensor:
        """The mean over non-empty sequences if they have weights, else over tokens. Never 0."""
        counts = self._sum("valid")
        if sequence_weights is None:
            mean = self._sum("weight").sum() / counts.sum()
        else:
            mean = (sequence_weights * counts.sign()).sum() / counts.sign().sum()
        return torch.where(mean > 0, mean, 1.0)

    def _sum(self, plane: str, groups: Tensor | None = None) -> Tensor:
        if self._sums is None:  # Adding up all outputs at once takes fewer operators than a few.
            assert self._grid is not None
            self._sums = self._grid.sequence_sums(self._outputs.transpose(0, 1)).transpose(0, 1)
        sums: Tensor = self._layout.get(self._sums, "sum", plane)
        return sums if groups is None else group_sums(sums, groups)


def _within(value: Tensor, low: float, high: float) -> Tensor:
    return value <= operand(high, value) if low == -math.inf else value.clamp(low, high) == value

"""The host's half of `correct`: rejection rates, weight statistics and histograms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals.histogram import HIGHEST_BIN, LOWEST_BIN, Histogram
from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import bin_of, histogram
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.measurements import KernelStats
from rlvitals.tensors.engine.metrics.correction import (
    CompiledCorrection,
    CompiledCriterion,
    CompiledWeights,
    score_plane,
)
from rlvitals.tensors.engine.metrics.mismatch import rejection_rates
from rlvitals.tensors.engine.rows import Array, Partition, RowSummaries, SequenceTable, fraction


class CorrectionStats(KernelStats):
    """Counts the device's own decisions, so that its rates always match the returned mask.

    Args:
        results: For a token-level criterion, its histogram's counts under its name. For any
            other, its value per sequence under its name, and its decisions under its `kept_flag`.
            If they apply, also `weight` and `within_bounds` per sequence, and the `divisor` that
            normalised the weights.
    """

    def __init__(
        self,
        correction: CompiledCorrection,
        grid: Grid,
        outputs: Tensor,
        results: Mapping[str, Tensor],
    ) -> None:
        super().__init__(correction.kernel, grid, outputs, results)
        self._correction = correction

    @property
    def kind(self) -> Hashable:
        correction = self._correction
        criteria = correction.token_criteria + correction.sequence_criteria
        return super().kind, criteria, correction.token_weights

    def readings(
        self,
        table: SequenceTable,
        labels: Sequence[Labels],
        more_slices: Mapping[str, Partition] | None = None,
    ) -> Readings:
        readings = super().readings(table, labels, more_slices)
        return msgspec.structs.replace(readings, histograms=self.histograms(table, table))

    def histograms(
        self, tokens: SequenceTable, sequences: SequenceTable | None
    ) -> dict[str, Histogram]:
        """Each criterion's, of the tokens in one table and of the sequences in the other."""
        return {
            each.name: histogram(
                *_token_bins(each, tokens),
                np.zeros(0) if sequences is None else _sequence_bins(each, sequences),
                each.given_bounds,
            )
            for each in self._correction.token_criteria + self._correction.sequence_criteria
        }

    def metrics(self, table: SequenceTable) -> dict[str, RowSummaries]:
        weights = _weights(self._correction.token_weights, table)
        return self.kernel.metrics(table) | _rejection(self._correction, table) | weights


def _rejection(correction: CompiledCorrection, table: SequenceTable) -> dict[str, RowSummaries]:
    """The rates of all criteria together, and of each alone."""
    tokens, kept = table.counts["mask"], table.counts[correction.kept_flag]
    kept_alone = {each.name: table.counts[each.kept_flag] for each in correction.token_criteria}
    for each in correction.sequence_criteria:
        keeps = table.extras[each.kept_flag]
        kept = kept * keeps
        kept_alone[each.name] = table.counts["valid"] * keeps
    return rejection_rates(tokens - kept, tokens) | {
        CRITERION_PREFIX + name: fraction(tokens - left, tokens)
        for name, left in kept_alone.items()
    }


def _weights(
    token_weights: CompiledWeights | None, table: SequenceTable
) -> dict[str, RowSummaries]:
    """The weights of all tokens in the mask, whether or not rejection kept them."""
    tokens, finite = table.counts["mask"], table.counts["valid"]
    zeros = np.zeros_like(finite)
    if "weight" in table.values:
        rows, within = table.values["weight"], finite - table.counts.get("beyond_bounds", 0)
        nonzero = within if token_weights is not None and token_weights.zero_outside else finite
    else:  # All finite tokens of a sequence have the same weight.
        weight: Any = table.extras.get("weight", 1.0)
        low, high = np.where(finite > 0, weight, np.inf), np.where(finite > 0, weight, -np.inf)
        rows = RowSummaries(finite, finite * weight, zeros, low, high, tokens - finite)
        nonzero, within = finite * (weight > 0), finite * table.extras.get("within_bounds", 1.0)
    # Add the non-finite tokens, whose weight is 0, by Chan's formula.
    m2 = rows.m2 + rows.total**2 * (tokens - finite) / np.maximum(finite * tokens, 1)
    low = np.where(finite < tokens, 0.0, rows.low)
    high = np.where(finite < tokens, np.maximum(rows.high, 0.0), rows.high)
    divisor = table.extras["divisor"][table.batches] if "divisor" in table.extras else 1.0
    normalised = rows.total / divisor, m2 / divisor**2, low / divisor, high / divisor
    return {
        "is_weight": RowSummaries(tokens, *normalised, zeros),
        "zero_weight_fraction": fraction(tokens - nonzero, tokens),
        "weight_truncated_fraction": fraction(finite - within, tokens),
    }


def _token_bins(criterion: CompiledCriterion, table: SequenceTable) -> tuple[Array, Array]:
    """Bins, and the number of tokens in each.

    Non-finite tokens go into the highest bin, because every threshold rejects them.
    """
    tokens, finite = table.counts["mask"], table.counts["valid"]
    if criterion.unit == "token":
        bins = np.arange(LOWEST_BIN, HIGHEST_BIN, dtype=np.float64)
        counts = table.extras[criterion.name].reshape(-1, len(bins)).sum(0)
        # The device also counted padding and non-finite tokens, all in the lowest bin.
        counts[0] = finite.sum() - counts[1:].sum()
    else:
        bins, counts = bin_of(_sequence_scores(criterion, table)), finite
    return np.append(bins, HIGHEST_BIN), np.append(counts, (tokens - finite).sum())


def _sequence_bins(criterion: CompiledCriterion, table: SequenceTable) -> Array:
    """The bin of each sequence that has tokens."""
    tokens, finite = table.counts["mask"], table.counts["valid"]
    bins = bin_of(_sequence_scores(criterion, table))
    return np.where(finite < tokens, HIGHEST_BIN, bins)[tokens > 0]


def _sequence_scores(criterion: CompiledCriterion, table: SequenceTable) -> Array:
    """Each sequence's score. Under a token-level criterion, that is its tokens' highest."""
    if criterion.unit == "token":
        return table.values[score_plane(criterion)].high
    value = table.extras[criterion.name]
    return np.abs(value) if criterion.plane == "x" else value

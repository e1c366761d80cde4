"""What another threshold would have rejected, from a criterion's histogram.

Only the bin that a threshold falls in is uncertain. The bounds take all of it or none, so they
always hold, and the estimate takes its scores to be evenly spread.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from rlvitals.corrections.criteria import Bound, Criterion
from rlvitals.histogram import HIGHEST_BIN, Histogram, bin_start

Unit = Literal["tokens", "sequences"]


class Estimate(msgspec.Struct):
    """The true value is between `low` and `high`."""

    estimate: float
    low: float
    high: float


class CurvePoint(msgspec.Struct):
    threshold: float
    tokens: float
    sequences: float


class WhatIf(msgspec.Struct):
    """What one criterion alone would have rejected, as shares of `tokens` and `sequences`.

    Attributes:
        current: The threshold in force, or null if it varied.
        threshold: The one asked about, or found. Null if no threshold gives the rate asked for.
        curve: The shares at each edge of a bin, from the strictest threshold to the loosest.
        bound: A threshold `t` is an `upper` or `lower` bound, or the `band` from `1/t` to `t`.
        lower: The bound in force, or null if there is none or it varied. `upper` likewise.
    """

    criterion: str
    current: float | None
    threshold: Estimate | None
    tokens: Estimate | None
    sequences: Estimate | None
    curve: list[CurvePoint]
    bound: Bound
    lower: float | None
    upper: float | None


def at_threshold(
    name: str, criterion: Criterion, histogram: Histogram, threshold: float | None
) -> WhatIf:
    """Without a `threshold`, take the one in force."""
    if threshold is None:
        threshold = _threshold_in_force(criterion, histogram)
    asked = None if threshold is None else Estimate(threshold, threshold, threshold)
    return _answer(name, criterion, histogram, asked)


def for_rate(
    name: str, criterion: Criterion, histogram: Histogram, rate: float, of: Unit
) -> WhatIf:
    """The strictest threshold that rejects no more than `rate`."""
    counts: list[int] = getattr(histogram, of)
    allowed = rate * sum(counts)
    scores = (0.0, 0.0, 0.0)
    for index, count in zip(reversed(histogram.bins), reversed(counts), strict=True):
        if count > allowed:
            if index == HIGHEST_BIN:
                return _answer(name, criterion, histogram, None)
            start, end = _edges(index)
            scores = (end - (end - start) * allowed / count, start, end)
            break
        allowed -= count
    estimate, *bounds = map(criterion.threshold, scores)
    return _answer(name, criterion, histogram, Estimate(estimate, min(bounds), max(bounds)))


def _answer(
    name: str, criterion: Criterion, histogram: Histogram, threshold: Estimate | None
) -> WhatIf:
    both = (histogram.tokens, histogram.sequences)
    tokens, sequences = (
        threshold and _rejected_share(histogram.bins, counts, criterion.score(threshold.estimate))
        for counts in both
    )
    curve = []
    edges = {edge for index in histogram.bins if index < HIGHEST_BIN for edge in _edges(index)}
    for edge in sorted(edges - {0.0}):
        shares = [_rejected_share(histogram.bins, counts, edge).estimate for counts in both]
        curve.append(CurvePoint(criterion.threshold(edge), *shares))
    current = _threshold_in_force(criterion, histogram)
    in_force = (criterion.bound, histogram.lower, histogram.upper)
    return WhatIf(name, current, threshold, tokens, sequences, curve, *in_force)


def _rejected_share(bins: Sequence[int], counts: Sequence[int], limit: float) -> Estimate:
    certain = possible = interpolated = 0.0
    for index, count in zip(bins, counts, strict=True):
        start, end = _edges(index)
        if index == HIGHEST_BIN or start > limit:
            certain += count
        elif end > limit:
            possible, interpolated = count, count * (end - limit) / (end - start)
    total = sum(counts) or 1
    return Estimate((certain + interpolated) / total, certain / total, (certain + possible) / total)


def _edges(index: int) -> tuple[float, float]:
    start = bin_start(index)
    return start, min(bin_start(index + 1), 2 * start or 1.0)  # The last finite bin ends too.


def _threshold_in_force(criterion: Criterion, histogram: Histogram) -> float | None:
    """One number stands for a band only if the band is symmetric."""
    lower, upper = histogram.lower, histogram.upper
    if criterion.bound == "band":
        return upper if lower and upper and abs(lower * upper - 1) < 1e-4 else None
    return (lower or None) if criterion.bound == "lower" else upper

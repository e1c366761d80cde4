"""Estimating how many independent samples a share is of, when its sender doesn't say.

A share of n samples has the variance p(1 - p) / n, so its scatter from step to step gives n away.
A history of zeros has no scatter, and there a cautious prior stands in.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from rlvitals_service.alerts.detectors.scales import Observation

_FEWEST_SAMPLES = 12  # What the prior assumes of a bare number.
_PRIOR_WEIGHT = 0.5  # The prior counts for as much as this many observed events.
_PRIOR_HALVES_AFTER = 4  # Steps with a share that is neither 0 nor 1.
_SHORTEST_SEQUENCE = 128  # Tokens.
_LENGTH_SPREAD = 0.5  # Lengths' deviation over their mean. If it is more, the prior errs cautious.


def estimate(before: Sequence[Observation], latest: Sequence[Observation]) -> float:
    """The independent samples behind one step. The two stretches may have different rates."""
    prior = _share_of_one_sequence([point.tokens for point in (*before, *latest) if point.tokens])
    informative_steps = sum(0 < point.value < 1 for point in before)
    expected = _PRIOR_WEIGHT * prior / (1 + informative_steps / _PRIOR_HALVES_AFTER)
    scatter = expected * prior
    for shares in filter(None, (_shares(before), _shares(latest))):
        mean = sum(shares) / len(shares)
        expected += (len(shares) - 1) * mean * (1 - mean)
        scatter += _scatter(shares)
    return expected / scatter


def z_between(
    before: Sequence[Observation], latest: Sequence[Observation], samples_per_step: float
) -> float:
    """The z-score of a G-test that two stretches of steps have the same rate.

    Unlike an arcsine root, this stays true when a step holds only one or two events.
    """
    groups = [_shares(before), _shares(latest)]
    pooled = sum(map(sum, groups)) / sum(map(len, groups))
    deviance = sum(len(each) * _deviance(sum(each) / len(each), pooled) for each in groups)
    return math.sqrt(samples_per_step * deviance)


def z_against(rate: float, share: float, samples: float) -> float:
    """The z-score of a G-test that a share of so many samples has a given rate."""
    return math.sqrt(samples * _deviance(_clamp(share), _clamp(rate)))


def _share_of_one_sequence(token_counts: Sequence[int]) -> float:
    """The fewer sequences a batch has, the more its token count varies from step to step."""
    if len(token_counts) < 2:
        return 1 / _FEWEST_SAMPLES
    mean = sum(token_counts) / len(token_counts)
    length = _scatter(token_counts) / (len(token_counts) - 1) / mean * (1 + _LENGTH_SPREAD**-2)
    return min(1 / _FEWEST_SAMPLES, max(length, _SHORTEST_SEQUENCE) / mean)


def _scatter(values: Sequence[float]) -> float:
    """The sum of squared deviations, taken between neighbours so that a drift adds nothing."""
    return sum([(a - b) ** 2 for a, b in pairwise(values)]) / 2


def _deviance(share: float, rate: float) -> float:
    pairs = ((share, rate), (1 - share, 1 - rate))
    return max(0.0, 2 * sum(a * math.log(a / max(b, 1e-12)) for a, b in pairs if a > 0))


def _shares(points: Sequence[Observation]) -> list[float]:
    return [_clamp(point.value) for point in points]


def _clamp(value: float) -> float:
    return min(1.0, max(0.0, value))

"""How many independent draws a share is of, learnt from its history when its sender doesn't say.

A share of a few sequences moves in lumps. Its variance is p(1 - p) times the lump, so its scatter
gives the lump away. A history of zeros shows nothing, and there a cautious guess stands in.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from rlvitals_service.alerts.scales import Point

_FEWEST_GUESSED = 12
_GUESS_WEIGHT = 0.5  # The guess counts for as much as seeing this many lumps.
_GUESS_FADES_AFTER = 4
_LEAST_LUMP_TOKENS = 128
_LENGTH_SPREAD = 0.5  # Lengths' deviation over their mean. If it is more, the guess errs large.


def learn(before: Sequence[Point], latest: Sequence[Point]) -> float:
    """The draws behind one step. The two stretches of steps may have different rates."""
    guess = _guess_lump([point.count for point in (*before, *latest) if point.count])
    lumps_seen = sum(0 < point.value < 1 for point in before)
    expected = _GUESS_WEIGHT * guess / (1 + lumps_seen / _GUESS_FADES_AFTER)
    scatter = expected * guess
    for shares in filter(None, (_shares(before), _shares(latest))):
        mean = sum(shares) / len(shares)
        expected += (len(shares) - 1) * mean * (1 - mean)
        scatter += _scatter(shares)
    return expected / scatter


def surprise(before: Sequence[Point], latest: Sequence[Point]) -> float:
    """How unlikely it is that two stretches have one rate, as the z-score of a G-test.

    Unlike an arcsine root, this stays true when a step holds only one or two lumps.
    """
    groups = [_shares(before), _shares(latest)]
    pooled = sum(map(sum, groups)) / sum(map(len, groups))
    deviance = sum(len(each) * _deviance(sum(each) / len(each), pooled) for each in groups)
    return math.sqrt(learn(before, latest) * deviance)


def surprise_at(rate: float, level: float, draws: float) -> float:
    """The same for a level of so many draws, against a given rate."""
    return math.sqrt(draws * _deviance(_clamp(level), _clamp(rate)))


def _guess_lump(counts: Sequence[int]) -> float:
    """One sequence's share. A batch's token count varies the more, the fewer sequences it has."""
    if len(counts) < 2:
        return 1 / _FEWEST_GUESSED
    mean = sum(counts) / len(counts)
    tokens = _scatter(counts) / (len(counts) - 1) / mean * (1 + _LENGTH_SPREAD**-2)
    return min(1 / _FEWEST_GUESSED, max(tokens, _LEAST_LUMP_TOKENS) / mean)


def _scatter(values: Sequence[float]) -> float:
    """The sum of squared deviations, taken between neighbours so that a drift adds nothing."""
    return sum([(a - b) ** 2 for a, b in pairwise(values)]) / 2


def _deviance(share: float, rate: float) -> float:
    pairs = ((share, rate), (1 - share, 1 - rate))
    return max(0.0, 2 * sum(a * math.log(a / max(b, 1e-12)) for a, b in pairs if a > 0))


def _shares(points: Sequence[Point]) -> list[float]:
    return [_clamp(point.value) for point in points]


def _clamp(value: float) -> float:
    return min(1.0, max(0.0, value))

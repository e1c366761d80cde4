"""Variance-stabilising scales, on which a metric's noise hardly depends on its level."""

import math
from typing import Literal

import msgspec

Scale = Literal["share", "log", "linear"]

_NOISE_FLOORS = {"share": 0.008, "log": 0.03, "linear": 0.0}
_TINY = 1e-12


class Observation(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A metric's pooled value at one step.

    Attributes:
        independent_samples: For a share, its effective sample size, if the sender's counts give it.
        tokens: Failing that, the number of tokens that it is a share of, if those are counted.
    """

    # The field order is part of the database format: only append.
    step: int
    value: float
    independent_samples: float | None = None
    tokens: int | None = None


def stabilise(scale: Scale, value: float, independent_samples: float | None = None) -> float:
    """The value itself, its log, or for a share its arcsine root."""
    if scale == "log":
        return math.log(max(value, _TINY))
    if scale == "linear":
        return value
    share = min(1.0, max(0.0, value))
    if independent_samples:  # Anscombe's form, which stays steady at counts near zero.
        share = (share * independent_samples + 3 / 8) / (independent_samples + 3 / 4)
    return math.asin(math.sqrt(share))


def noise_floor(scale: Scale, independent_samples: float | None = None) -> float:
    """The least standard deviation of one stabilised value, however calm its history is."""
    if scale == "share" and independent_samples:
        return max(0.5 / math.sqrt(independent_samples + 0.5), _NOISE_FLOORS[scale])
    return _NOISE_FLOORS[scale]

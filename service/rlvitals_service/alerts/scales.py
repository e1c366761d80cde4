"""Scales on which a metric's noise hardly depends on its level, so that one z-score fits all."""

import math
from typing import Literal

import msgspec

Scale = Literal["share", "log", "linear"]

_LEAST_NOISE = {"share": 0.008, "log": 0.03, "linear": 0.0}
_TINY = 1e-12


class Point(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A metric at one step.

    Attributes:
        units: For a share, the independent draws behind it, if the sender's counts tell.
        count: Failing that, the tokens that it is a share of, if those are counted.
    """

    # The field order is part of the database format: only append.
    step: int
    value: float
    units: float | None = None
    count: int | None = None


def stabilise(scale: Scale, value: float, units: float | None = None) -> float:
    if scale == "log":
        return math.log(max(value, _TINY))
    if scale == "linear":
        return value
    share = min(1.0, max(0.0, value))
    if units:  # Anscombe's form of the arcsine root, which stays steady at counts near zero.
        share = (share * units + 3 / 8) / (units + 3 / 4)
    return math.asin(math.sqrt(share))


def least_noise(scale: Scale, units: float | None = None) -> float:
    """The noise that sampling alone gives one stabilised value, however calm its history is."""
    sampling = 0.5 / math.sqrt(units + 0.5) if scale == "share" and units else 0.0
    return max(sampling, _LEAST_NOISE[scale])

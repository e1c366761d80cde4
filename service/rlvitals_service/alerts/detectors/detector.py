"""What counts as a change in a series, and the record of one that was found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import msgspec

from rlvitals_service.alerts.detectors.scales import Observation, Scale, stabilise

Shape = Literal["spike", "shift", "ramp", "creep", "level"]


@dataclass(frozen=True)
class Detector:
    """What counts as a change. It must both matter and stand out from the noise.

    Attributes:
        falling: A fall is bad, not a rise.
        min_change: To matter, the level must move at least this far from its baseline.
        min_ratio: To matter, it must also move by this factor.
        sigmas: To stand out, it must move by this many times the noise.
        windows: The numbers of latest steps whose level is tested. With 1, a lone step can fire.
        warm_up: The steps of history needed first.
        warm_up_factor: A change this many times the size that matters fires during the warm-up.
        ramp_change: A ramp must also move at least this far.
        limit: A level past this fires whatever the history says.
        limit_steps: The limit must be passed on this many steps in a row. If this is not given,
            the median of a few steps must pass it by more than noise explains.
        streak_steps: Fire when this many steps in a row all matter, however noisy each one is.
        creep_factor: Fire at this many times the change that matters, from the run's best level.
    """

    scale: Scale
    falling: bool = False
    min_change: float = 0.0
    min_ratio: float = 1.0
    sigmas: float = 5.0
    windows: tuple[int, ...] = (3,)
    warm_up: int = 10
    warm_up_factor: float | None = None
    ramp_change: float = 0.0
    limit: float | None = None
    limit_steps: int | None = None
    streak_steps: int | None = None
    creep_factor: float | None = None

    @property
    def sign(self) -> int:
        """Multiplying by this makes worse values higher."""
        return -1 if self.falling else 1

    def level(self, values: Sequence[float]) -> float:
        """A median ignores lone outliers. Rewards are often 0 or 1, where only a mean is steady."""
        return sum(values) / len(values) if self.scale == "linear" else median(values)

    def matters(self, level: float, baseline: float, factor: float = 1.0) -> bool:
        """Whether a level is worse than its baseline by `factor` times the least that matters."""
        if self.falling:
            change, relative = baseline - level, 1 - 1 / self.min_ratio
        else:
            change, relative = level - baseline, self.min_ratio - 1
        return change > factor * max(self.min_change, relative * abs(baseline))

    def scaled(self, value: float, independent_samples: float | None) -> float:
        """A value on the detector's stabilised scale, turned so that worse is higher."""
        if self.scale == "log":  # Values far too small to matter would otherwise look wild.
            value += self.min_change / 10
        return self.sign * stabilise(self.scale, value, independent_samples)

    def lacks_sample_size(self, point: Observation) -> bool:
        """Whether it is a share of an unknown number of samples, which may be very few."""
        return self.scale == "share" and point.independent_samples is None


class Finding(msgspec.Struct):
    """A change, with what is needed to see it end. It is stored while its alert fires.

    Attributes:
        window: How many of the latest steps show it.
        baseline: The level that it moved from. None if it passed a limit.
        calm_below: The `Detector.scaled` level under which it no longer stands out.
    """

    shape: Shape
    window: int
    baseline: float | None
    calm_below: float = -math.inf

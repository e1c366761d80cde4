"""What counts as a change in a series, and the record of one that was found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

import msgspec

from rlvitals_service.alerts.detectors.scales import Observation, Scale, stabilise

Shape = Literal["spike", "shift", "ramp", "creep", "level"]

_TINY = 1e-12
_FAR_BELOW = 10
_LARGEST_SHARE = 0.95  # The odds of a larger one would be ruled by its noise.


@dataclass(frozen=True)
class Detector:
    """What counts as a change. It must both matter and stand out from the noise.

    Attributes:
        falling: A fall is bad, not a rise.
        min_change: To matter, the level must move at least this far from its baseline.
        min_ratio: To matter, it must also move by this factor.
        sigmas: To stand out, it must move by this many times the noise.
        windows: The numbers of latest steps whose level is tested. With 1, a lone step can fire.
        every_step: Each step of the window must matter, for a series whose spikes come in bursts.
        warm_up: The steps of history needed first.
        warm_up_factor: A change this many times the size that matters fires during the warm-up.
        breakout_after: The steps of history that a breakout needs. None tests for none.
        ramp_factor: A ramp must be this many times the change that matters. None tests for none.
        ramp_change: A ramp must also move at least this far.
        limit: A level past this fires whatever the history says.
        limit_steps: The limit must be passed on this many steps in a row. If this is not given,
            it must be passed by more than noise explains, or often, or once and by far.
        streak_steps: Fire when this many steps in a row all matter, however noisy each one is.
        creep_factor: Fire at this many times the change that matters, from the run's best level.
        climb_factor: Fire at this many times the change that matters, if it came steadily.
    """

    scale: Scale
    falling: bool = False
    min_change: float = 0.0
    min_ratio: float = 1.0
    sigmas: float = 5.0
    windows: tuple[int, ...] = (3,)
    every_step: bool = False
    warm_up: int = 10
    warm_up_factor: float | None = None
    breakout_after: int | None = None
    ramp_factor: float | None = 1.0
    ramp_change: float = 0.0
    limit: float | None = None
    limit_steps: int | None = None
    streak_steps: int | None = None
    creep_factor: float | None = None
    climb_factor: float | None = None

    @property
    def sign(self) -> int:
        """Multiplying by this makes worse values higher."""
        return -1 if self.falling else 1

    def level(self, values: Sequence[float]) -> float:
        """A median ignores lone outliers. Rewards are often 0 or 1, where only a mean is steady."""
        return sum(values) / len(values) if self.scale == "linear" else median(values)

    def factor_after(self, steps: int) -> float | None:
        """How many times the change that matters is needed after so many steps, if any will do."""
        return 1.0 if steps >= self.warm_up else self.warm_up_factor

    @property
    def clearly_healthy(self) -> float:
        """For a metric that rises: a level far below its limit, or too low to matter."""
        return self.min_change if self.limit is None else self.limit / _FAR_BELOW

    def matters(self, level: float, baseline: float, factor: float = 1.0) -> bool:
        """Whether a level is worse than its baseline by `factor` times the least that matters."""
        if self.falling and self.scale == "log":  # A fall by a ratio is a rise in reverse.
            level, baseline = baseline, level
        if self.falling and self.scale != "log":
            change, relative = baseline - level, 1 - 1 / self.min_ratio
        else:
            change, relative = level - baseline, self.min_ratio - 1
        return change > factor * max(self.min_change, relative * abs(baseline))

    def scaled(self, value: float, independent_samples: float | None) -> float:
        """A value on the detector's stabilised scale, turned so that worse is higher."""
        if self.scale == "log":  # Values far too small to matter would otherwise look wild.
            value += self.min_change / 10
        return self.sign * stabilise(self.scale, value, independent_samples)

    def magnitude(self, value: float, baseline: float | None) -> float | None:
        """How bad a value is, as a positive number whose ratios mean "so many times worse"."""
        if self.scale == "log":
            size = 1 / max(value, _TINY) if self.falling else value
        elif self.scale == "share":  # As odds, since a share of 20% can't grow tenfold.
            size = self._odds(value) - (0.0 if baseline is None else self._odds(baseline))
        else:
            size = 0.0 if baseline is None else self.sign * (value - baseline)
        return size if size > 0 else None

    def _odds(self, share: float) -> float:
        bad = min(1 - share if self.falling else share, _LARGEST_SHARE)
        return bad / (1 - bad)

    def lacks_sample_size(self, point: Observation) -> bool:
        """Whether it is a share of an unknown number of samples, which may be very few."""
        return self.scale == "share" and point.independent_samples is None


class Finding(msgspec.Struct):
    """A change, with what is needed to see it end. It is stored while its alert fires.

    Attributes:
        window: How many of the latest steps show it.
        baseline: The level that it moved from. None if it passed a limit.
        calm_below: The `Detector.scaled` level under which it no longer stands out.
        onset: For a gradual change, the step at which it left its baseline.
    """

    shape: Shape
    window: int
    baseline: float | None
    calm_below: float = -math.inf
    onset: int | None = None

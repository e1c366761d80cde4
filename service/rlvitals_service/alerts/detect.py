"""Telling a real change in one series from its noise, which is learnt from its own history."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

import msgspec

from rlvitals_service.alerts import draws
from rlvitals_service.alerts.scales import Point, Scale, least_noise, stabilise

Shape = Literal["spike", "shift", "ramp", "creep", "level"]

HISTORY = 160
CALM_STEPS = 4
_LEAST_HISTORY = 5
_RELAPSE_STEPS = 25  # A fault that returns this soon must then stay away as long, or it would flap.
_LOCAL = 15  # A sudden change is measured from this many steps, so that slow wander cancels.
_RAMP_WINDOW, _RAMP_GAP, _RAMP_REFERENCE = 10, 20, 20
_RAMP_NOISE = 0.8  # Wander is slow, so a window's mean is hardly steadier than one step.
_ANCHOR_STEPS = 40
_LIMIT_WINDOW = 5
_DURING = 20
_ABSENT_STEPS = 25


@dataclass(frozen=True)
class Detector:
    """What counts as a change. It must both matter and stand out from the noise.

    Attributes:
        falling: A fall is bad, not a rise.
        min_change: To matter, the level must move this far from its baseline...
        min_ratio: ...and by this factor.
        sigmas: To stand out, it must move by this many times the noise.
        windows: The numbers of latest steps whose level is tested. With 1, a lone step can fire.
        warm_up: The steps of history needed first.
        early: During the warm-up, only a change this many times the size that matters can fire.
        ramp_change: In place of `min_change` for a ramp.
        limit: A level past this fires whatever the history says.
        limit_steps: For how many steps, if not the usual few, with no allowance for noise.
        streak: Fire when this many steps in a row all matter, however noisy each one is.
        creep: Fire at this many times the change that matters, from the best level of the run.
    """

    scale: Scale
    falling: bool = False
    min_change: float = 0.0
    min_ratio: float = 1.0
    sigmas: float = 5.0
    windows: tuple[int, ...] = (3,)
    warm_up: int = 10
    early: float | None = None
    ramp_change: float = 0.0
    limit: float | None = None
    limit_steps: int | None = None
    streak: int | None = None
    creep: float | None = None

    @property
    def sign(self) -> int:
        return -1 if self.falling else 1

    def level(self, values: Sequence[float]) -> float:
        """A median ignores lone outliers. Rewards are often 0 or 1, where only a mean is steady."""
        return sum(values) / len(values) if self.scale == "linear" else median(values)

    def matters(self, level: float, baseline: float, part: float = 1.0) -> bool:
        if self.falling:
            change, factor = baseline - level, 1 - 1 / self.min_ratio
        else:
            change, factor = level - baseline, self.min_ratio - 1
        return change > part * max(self.min_change, factor * abs(baseline))


class Finding(msgspec.Struct):
    """A change, with what is needed to see it end.

    Attributes:
        window: How many of the latest steps show it.
        calm_below: The stabilised level, times the sign, under which it no longer stands out.
    """

    shape: Shape
    window: int
    baseline: float | None
    calm_below: float = -math.inf


class Track(msgspec.Struct):
    """One series. Steps during an incident stay out of `usual`, so it never becomes the baseline.

    Attributes:
        anchor: The best level that the run has held for a while, and the step where it did.
        absent: How many steps have closed since the latest with a value.
        longest_absence: The most that did before a value came again.
    """

    usual: list[Point] = []
    during: list[Point] = []
    calm: int = 0
    relapsed: bool = False
    anchor: Point | None = None
    since_anchor: int = 0
    absent: int = 0
    longest_absence: int = 0

    @property
    def latest(self) -> Point | None:
        if self.during and not (self.usual and self.usual[-1].step >= self.during[-1].step):
            return self.during[-1]
        return self.usual[-1] if self.usual else None

    @property
    def is_abandoned(self) -> bool:
        """Whether values have stopped coming, allowing for a metric that skips steps."""
        return self.absent >= max(_ABSENT_STEPS, 2 * self.longest_absence)

    def attend(self, present: bool) -> None:
        if not present:
            self.absent += 1
        elif self.absent:
            self.absent, self.longest_absence = 0, max(self.absent, self.longest_absence)

    def roll_back(self, step: int) -> None:
        self.usual = [point for point in self.usual if point.step < step]
        self.during = [point for point in self.during if point.step < step]
        self.calm = 0
        if self.anchor and self.anchor.step >= step:
            self.anchor = None

    def admit(self, detector: Detector, point: Point) -> None:
        self.usual.append(point)
        del self.usual[:-HISTORY]
        self.since_anchor += 1
        if detector.creep and self.since_anchor >= _ANCHOR_STEPS <= len(self.usual):
            self.since_anchor = 0
            level = detector.level([each.value for each in self.usual[-_ANCHOR_STEPS:]])
            if self.anchor is None or detector.sign * (level - self.anchor.value) < 0:
                self.anchor = Point(point.step, level)

    def begin(self, finding: Finding, point: Point) -> None:
        """Take the steps that led up to a finding out of the baseline."""
        lead = finding.window - 1 + (_RAMP_GAP if finding.shape == "ramp" else 0)
        kept = max(0, len(self.usual) - lead)
        calm = [each for each in self.usual if self.during and each.step > self.during[-1].step]
        self.relapsed = bool(self.during) and len(calm) < _RELAPSE_STEPS
        self.during, self.calm = [*self.usual[kept:], point][-_DURING:], 0
        del self.usual[kept:]

    def has_ended(self, detector: Detector, finding: Finding, point: Point) -> bool:
        self.during = [*self.during, point][-_DURING:]
        level = detector.level([each.value for each in self.during[-finding.window :]])
        if finding.baseline is None:
            elevated = _near_limit(detector, point.value if detector.limit_steps else level)
        else:
            stands_out = scaled_value(detector, level, point) > finding.calm_below
            elevated = stands_out and detector.matters(level, finding.baseline, part=0.5)
        self.calm = 0 if elevated or _past_limit(detector, self.during) else self.calm + 1
        return self.calm >= (_RELAPSE_STEPS if self.relapsed else CALM_STEPS)


def detect(detector: Detector, track: Track, point: Point) -> Finding | None:
    points = [*track.usual, point]
    values = [each.value for each in points]
    if max(values) - min(values) >= detector.min_change:  # Or no change among them can matter.
        for window in detector.windows:
            if finding := _sudden(detector, points, values, window):
                return finding
        if finding := _ramp(detector, points, values) or _streak(detector, values):
            return finding
    return _creep(detector, track, points, values) or _past_limit(detector, points)


def _sudden(
    detector: Detector, points: list[Point], values: list[float], window: int
) -> Finding | None:
    """Compare the latest steps with those just before, and that with how it usually comes out."""
    before = len(points) - window
    part = 1.0 if before >= detector.warm_up else detector.early
    if part is None or before < _LEAST_HISTORY:
        return None
    local = max(_LOCAL, 2 * window)
    baseline = detector.level(values[max(0, before - local) : before])
    latest = values[before:]
    if not (
        detector.matters(detector.level(latest), baseline, part)
        and detector.matters(median(latest), baseline)
    ):
        return None
    scale = _scaler(detector, points[:before], points[before:])

    def jump(scaled: list[float], end: int, width: int) -> float:
        start = end - width
        return detector.level(scaled[start:end]) - detector.level(
            scaled[max(0, start - local) : start]
        )

    def margin_for(noise: float) -> float:
        return detector.sigmas * noise * _doubt(before / window**0.5)

    recent = [scale(each) for each in points[-window - local :]]
    rise = jump(recent, len(recent), window)
    pooling = math.sqrt(1.3 / window) if window > 1 else 1.0
    least = least_noise(detector.scale, points[-1].units)
    # Most candidates fall here, before the costly look at the whole history.
    if rise <= margin_for(least * pooling) or _is_chance(
        detector, points[:before], points[before:]
    ):
        return None
    history = [scale(each) for each in points[:before]]

    def usual_jump(width: int) -> float:
        return _size([jump(history, end, width) for end in range(width + 2, before + 1)])

    noise = max(usual_jump(1), least) * pooling
    margin = margin_for(max(noise, usual_jump(window)) if window > 1 else noise)
    if rise <= margin:
        return None
    calm_below = scaled_value(detector, baseline, points[-1]) + margin / 2
    return Finding("spike" if window == 1 else "shift", window, baseline, calm_below)


def _ramp(detector: Detector, points: list[Point], values: list[float]) -> Finding | None:
    """Compare the latest steps with the run some way back, against how far it wandered then."""
    end = len(points) - _RAMP_WINDOW - _RAMP_GAP
    if not detector.windows or end < max(_RAMP_REFERENCE, detector.warm_up):
        return None
    baseline = detector.level(values[:end])
    level = detector.level(values[-_RAMP_WINDOW:])
    if not detector.matters(level, baseline) or abs(level - baseline) < detector.ramp_change:
        return None
    if _is_chance(detector, points[:end], points[-_RAMP_WINDOW:]):
        return None
    scaled = list(map(_scaler(detector, points[:end], points[-_RAMP_WINDOW:]), points))
    centre = detector.level(scaled[:end])
    spread = 1.4826 * median(abs(each - centre) for each in scaled[:end])
    if detector.scale == "linear":
        spread = _size([each - centre for each in scaled[:end]])
    noise = max(spread, least_noise(detector.scale, points[-1].units)) * _RAMP_NOISE
    margin = detector.sigmas * noise * _doubt(end)
    if sum(scaled[-_RAMP_WINDOW:]) / _RAMP_WINDOW - centre <= margin:
        return None
    return Finding("ramp", _RAMP_WINDOW, baseline, centre + margin / 2)


def _streak(detector: Detector, values: list[float]) -> Finding | None:
    """A sign test, for series too noisy for any level to stand out."""
    steps = detector.streak
    if not steps or len(values) < 2 * steps:
        return None
    earlier = values[:-steps]
    baseline = detector.level(earlier)
    if not all(detector.matters(value, baseline) for value in values[-steps:]):
        return None
    chance = fmean(detector.matters(value, baseline) for value in earlier)
    return Finding("shift", steps, baseline) if chance**steps < 1e-5 else None


def _creep(
    detector: Detector, track: Track, points: list[Point], values: list[float]
) -> Finding | None:
    """A change too slow for the trailing history to show."""
    if not (detector.creep and track.anchor and len(values) >= _ANCHOR_STEPS):
        return None
    best, level = track.anchor.value, detector.level(values[-_ANCHOR_STEPS:])
    if not detector.matters(level, best, detector.creep):
        return None
    return Finding("creep", _DURING, best, scaled_value(detector, (best + level) / 2, points[-1]))


def _past_limit(detector: Detector, points: Sequence[Point]) -> Finding | None:
    limit, latest, sign = detector.limit, points[-1], detector.sign
    if limit is None or sign * (latest.value - limit) <= 0:
        return None
    if steps := detector.limit_steps:
        recent = points[-steps:]
        if len(recent) < steps or any(sign * (each.value - limit) <= 0 for each in recent):
            return None
        return Finding("level", steps, None)
    recent = points[-_LIMIT_WINDOW:]
    level = sorted(sign * each.value for each in recent)[(len(recent) - 1) // 2] * sign
    noise = least_noise(detector.scale, latest.units) / math.sqrt(len(recent))
    excess = sign * (stabilise(detector.scale, level) - stabilise(detector.scale, limit))
    if len(recent) < 3 or excess <= 2 * noise:
        return None
    if _is_lumpy(detector, latest):
        units = len(recent) * draws.learn(points[:-_LIMIT_WINDOW], recent)
        if draws.surprise_at(limit, level, units) <= 2:
            return None
    return Finding("level", len(recent), None)


def _near_limit(detector: Detector, level: float) -> bool:
    """A limit that allows for noise is left by a margin, so that a level beside it can't flap."""
    if (limit := detector.limit) is None:
        return False
    margin = 0.0 if detector.limit_steps else 0.2 * abs(limit)
    return detector.sign * (level - limit) > -margin


def scaled_value(detector: Detector, value: float, point: Point) -> float:
    """A value on the detector's scale, turned so that worse is higher."""
    if detector.scale == "log":  # Values far too small to matter would otherwise look wild.
        value += detector.min_change / 10
    return detector.sign * stabilise(detector.scale, value, point.units)


def _scaler(
    detector: Detector, before: Sequence[Point], latest: Sequence[Point]
) -> Callable[[Point], float]:
    """What puts points on the detector's scale, for comparing these two stretches."""
    if _is_lumpy(detector, latest[-1]):
        units = draws.learn(before, latest)
        return lambda point: detector.sign * stabilise("share", point.value, units)
    return lambda point: scaled_value(detector, point.value, point)


def _is_lumpy(detector: Detector, point: Point) -> bool:
    """Whether it is a share of an unknown number of draws, which may be very few."""
    return detector.scale == "share" and point.units is None


def _is_chance(detector: Detector, before: Sequence[Point], latest: Sequence[Point]) -> bool:
    return _is_lumpy(detector, latest[-1]) and draws.surprise(before, latest) <= detector.sigmas


def _size(residuals: Sequence[float]) -> float:
    """Their root mean square, with the largest few cut down so that an outlier blinds nothing."""
    sizes = sorted(map(abs, residuals))
    if not sizes:
        return 0.0
    cap = 1.5 * sizes[int(0.95 * (len(sizes) - 1))]
    return math.hypot(*(min(size, cap) for size in sizes)) / math.sqrt(len(sizes))


def _doubt(samples: float) -> float:
    """Widens the margin while the noise is known from few steps, as Student's t does."""
    return 1 + 5 / samples

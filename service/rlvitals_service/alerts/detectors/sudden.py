"""Spikes, shifts and breakouts: the latest steps against those just before them."""

import math
from itertools import groupby
from statistics import fmean, median

from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.noise import (
    Contrast,
    neighbour_scatter,
    small_sample_factor,
    winsorised_rms,
)
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.detectors.track import History

_SHORTEST_HISTORY = 5  # For noise to be measured.
_BREAKOUT_STEPS = 3
_BREAKOUT_SCATTER = 0.7  # Of `sigmas`, since the ranks are evidence too.
_REFERENCE_STEPS = 15  # A jump is measured from this many steps, so that slow wander cancels.
_STREAK_P_VALUE = 1e-5


def spike_or_shift(detector: Detector, history: History) -> Finding | None:
    if history.span < detector.min_change:
        return None
    for window in detector.windows:
        if finding := _jump_in_window(detector, history, window):
            return finding
    return None


def breakout(detector: Detector, history: History) -> Finding | None:
    """A rank test: each of the latest steps matters, and is worse than every step before them.

    It needs only a rough measure of noise, so it works in a run's first steps.
    """
    values = history.values
    if detector.breakout_after is None or history.span < detector.min_change:
        return None
    steps = _BREAKOUT_STEPS
    if len(values) - steps < _SHORTEST_HISTORY:
        steps += 1  # Over so few steps, three would be the worst by chance too often.
    earlier, latest = values[:-steps], values[-steps:]
    factor = detector.factor_after(len(earlier))
    if factor is None or len(earlier) < detector.breakout_after:
        return None
    baseline = detector.level(earlier[-_REFERENCE_STEPS:])
    if not all(detector.matters(value, baseline) for value in latest):
        return None
    if not detector.matters(detector.level(latest), baseline, factor):
        return None
    best, worst = (max, min) if detector.falling else (min, max)
    if not detector.matters(best(latest), worst(earlier), factor=0.25):
        return None
    before, after = (
        [detector.scaled(value, history.independent_samples) for value in stretch]
        for stretch in (earlier, latest)
    )
    rise = detector.level(after) - detector.level(before[-_REFERENCE_STEPS:])
    if rise <= _BREAKOUT_SCATTER * detector.sigmas * neighbour_scatter(before):
        return None
    return Finding("shift", steps, baseline)


def streak(detector: Detector, history: History) -> Finding | None:
    """A sign test, for series too noisy for any level to stand out."""
    steps, values = detector.streak_steps, history.values
    if not steps or len(values) < 2 * steps or history.span < detector.min_change:
        return None
    earlier = values[:-steps]
    baseline = detector.level(earlier)
    if not all(detector.matters(value, baseline) for value in values[-steps:]):
        return None
    chance = fmean(detector.matters(value, baseline) for value in earlier)
    return Finding("shift", steps, baseline) if chance**steps < _STREAK_P_VALUE else None


def _jump_in_window(detector: Detector, history: History, window: int) -> Finding | None:
    """The jump's noise is how the same comparison came out at each earlier step."""
    points, values = history.points, history.values
    before = len(points) - window
    factor = detector.factor_after(before)
    if factor is None or before < _SHORTEST_HISTORY:
        return None
    reference = max(_REFERENCE_STEPS, 2 * window)
    baseline = detector.level(values[max(0, before - reference) : before])
    latest = values[before:]
    if not detector.matters(detector.level(latest), baseline, factor):
        return None
    deciding = latest if detector.every_step else [median(latest)]
    if not all(detector.matters(value, baseline) for value in deciding):
        return None

    def jump(scaled: list[float], end: int, width: int) -> float:
        start = end - width
        earlier = scaled[max(0, start - reference) : start]
        return detector.level(scaled[start:end]) - detector.level(earlier)

    def margin_for(noise: float) -> float:
        return detector.sigmas * noise * small_sample_factor(before / window**0.5)

    contrast = Contrast(detector, points[:before], points[before:])
    recent = contrast.scaled(points[-window - reference :])
    rise = jump(recent, len(recent), window)
    averaging = math.sqrt(1.3 / window) if window > 1 else 1.0  # A window's noise over a step's.
    floor = noise_floor(detector.scale, history.independent_samples)
    # Most candidates end here, before the costly look at the whole history.
    if rise <= margin_for(floor * averaging) or contrast.could_be_chance():
        return None
    episode = _lone_episode(detector, values[:before], baseline)
    past = contrast.scaled([*points[: episode.start], *points[episode.stop : before]])

    def typical_jump(width: int) -> float:
        ends = range(width + 2, len(past) + 1)
        return winsorised_rms([jump(past, end, width) for end in ends])

    noise = max(typical_jump(1), floor) * averaging
    margin = margin_for(max(noise, typical_jump(window)) if window > 1 else noise)
    if rise <= margin:
        return None
    calm_below = detector.scaled(baseline, history.independent_samples) + margin / 2
    return Finding("spike" if window == 1 else "shift", window, baseline, calm_below)


def _lone_episode(detector: Detector, values: list[float], baseline: float) -> range:
    """A run of steps that holds most of the bad ones, and so is an event and not noise.

    It is left out of the noise, or one earlier dip would hide a later collapse.
    """
    runs = groupby(range(len(values)), lambda index: detector.matters(values[index], baseline))
    episodes = [list(run) for is_bad, run in runs if is_bad]
    longest = max(episodes, key=len, default=[])
    stands_alone = len(longest) > max(1, sum(map(len, episodes)) / 2)
    if not stands_alone or len(values) - len(longest) < _REFERENCE_STEPS:
        return range(0)
    return range(longest[0], longest[-1] + 1)

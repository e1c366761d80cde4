"""Ramps, creeps and climbs: changes too slow to show against the steps just before."""

import math
from itertools import pairwise
from statistics import median

from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.noise import (
    Contrast,
    neighbour_scatter,
    small_sample_factor,
    winsorised_rms,
)
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.detectors.track import (
    ANCHOR_STEPS,
    FIRING_STEPS,
    OPENING_STEPS,
    RAMP_GAP,
    History,
)

_RAMP_WINDOW = 10
_SHORTEST_REFERENCE = 20
_WINDOW_NOISE = 0.8  # Wander is slow, so a window's mean is hardly steadier than one step.
_MAD_TO_SIGMA = 1.4826
_CLIMB_STAGES = 4


def ramp(detector: Detector, history: History) -> Finding | None:
    """Compare the latest steps with the run some way back, against how far it wandered then."""
    points, values = history.points, history.values
    end = len(points) - _RAMP_WINDOW - RAMP_GAP
    if history.span < detector.min_change or not detector.windows:
        return None
    if not detector.ramp_factor or end < max(_SHORTEST_REFERENCE, detector.warm_up):
        return None
    baseline = detector.level(values[:end])
    level = detector.level(values[-_RAMP_WINDOW:])
    if not detector.matters(level, baseline, detector.ramp_factor):
        return None
    if abs(level - baseline) < detector.ramp_change:
        return None
    contrast = Contrast(detector, points[:end], points[-_RAMP_WINDOW:])
    if contrast.could_be_chance():
        return None
    reference = contrast.scaled(points[:end])
    centre = detector.level(reference)
    if detector.scale == "linear":  # Rewards of 0 or 1 have no median absolute deviation.
        spread = winsorised_rms([each - centre for each in reference])
    else:
        spread = _MAD_TO_SIGMA * median(abs(each - centre) for each in reference)
    if detector.every_step:  # Bursts of spikes leave the median absolute deviation unmoved.
        spread = max(spread, neighbour_scatter(reference))
    noise = max(spread, noise_floor(detector.scale, history.independent_samples)) * _WINDOW_NOISE
    margin = detector.sigmas * noise * small_sample_factor(end)
    if sum(contrast.scaled(points[-_RAMP_WINDOW:])) / _RAMP_WINDOW - centre <= margin:
        return None
    return Finding(
        "ramp", _RAMP_WINDOW, baseline, centre + margin / 2, _onset(detector, history, baseline)
    )


def creep(detector: Detector, history: History) -> Finding | None:
    """Compare with the best level of the whole run, which the baseline may have long forgotten."""
    if not (detector.creep_factor and history.anchor and len(history.values) >= ANCHOR_STEPS):
        return None
    best, level = history.anchor.value, detector.level(history.values[-ANCHOR_STEPS:])
    if not detector.matters(level, best, detector.creep_factor):
        return None
    samples = history.independent_samples
    scatter = neighbour_scatter([detector.scaled(value, samples) for value in history.values])
    rise = detector.scaled(level, samples) - detector.scaled(best, samples)
    if rise <= detector.sigmas * scatter * math.sqrt(2 / ANCHOR_STEPS):
        return None
    halfway = detector.scaled((best + level) / 2, samples)
    return Finding("creep", FIRING_STEPS, best, halfway, _onset(detector, history, best))


def climb(detector: Detector, history: History) -> Finding | None:
    """Find a trend with no calm stretch before it, which the other tests take for noise.

    Each quarter of the history must be worse than the one before.
    """
    points, values = history.points, history.values
    if not detector.climb_factor or len(values) < _CLIMB_STAGES * OPENING_STEPS:
        return None
    start, level = detector.level(values[:OPENING_STEPS]), detector.level(values[-OPENING_STEPS:])
    if not detector.matters(level, start, detector.climb_factor):
        return None
    contrast = Contrast(detector, points[:OPENING_STEPS], points[-OPENING_STEPS:])
    scaled = contrast.scaled(points)
    edges = [len(scaled) * stage // _CLIMB_STAGES for stage in range(_CLIMB_STAGES + 1)]
    stages = [detector.level(scaled[first:end]) for first, end in pairwise(edges)]
    if any(later <= earlier for earlier, later in pairwise(stages)) or contrast.could_be_chance():
        return None
    scatter = max(
        neighbour_scatter(scaled), noise_floor(detector.scale, history.independent_samples)
    )
    margin = detector.sigmas * scatter
    opening = detector.level(scaled[:OPENING_STEPS])
    if detector.level(scaled[-OPENING_STEPS:]) - opening <= margin:
        return None
    return Finding(
        "ramp", OPENING_STEPS, start, opening + margin / 2, _onset(detector, history, start)
    )


def _onset(detector: Detector, history: History, baseline: float) -> int:
    """The step since which the series has stayed away from its baseline."""
    onset = history.points[-1].step
    for point in reversed(history.points):
        if not detector.matters(point.value, baseline, factor=0.25):
            break
        onset = point.step
    return onset

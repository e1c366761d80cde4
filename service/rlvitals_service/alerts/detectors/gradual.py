"""Ramps and creeps: changes too slow to show against the steps just before."""

from statistics import median

from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.noise import Contrast, small_sample_factor, winsorised_rms
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.detectors.track import ANCHOR_STEPS, FIRING_STEPS, RAMP_GAP, History

_RAMP_WINDOW = 10
_SHORTEST_REFERENCE = 20
_WINDOW_NOISE = 0.8  # Wander is slow, so a window's mean is hardly steadier than one step.
_MAD_TO_SIGMA = 1.4826


def ramp(detector: Detector, history: History) -> Finding | None:
    """Compare the latest steps with the run some way back, against how far it wandered then."""
    points, values = history.points, history.values
    end = len(points) - _RAMP_WINDOW - RAMP_GAP
    if history.span < detector.min_change or not detector.windows:
        return None
    if end < max(_SHORTEST_REFERENCE, detector.warm_up):
        return None
    baseline = detector.level(values[:end])
    level = detector.level(values[-_RAMP_WINDOW:])
    if not detector.matters(level, baseline) or abs(level - baseline) < detector.ramp_change:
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
    noise = max(spread, noise_floor(detector.scale, history.independent_samples)) * _WINDOW_NOISE
    margin = detector.sigmas * noise * small_sample_factor(end)
    if sum(contrast.scaled(points[-_RAMP_WINDOW:])) / _RAMP_WINDOW - centre <= margin:
        return None
    return Finding("ramp", _RAMP_WINDOW, baseline, centre + margin / 2)


def creep(detector: Detector, history: History) -> Finding | None:
    """Compare with the best level of the whole run, which the baseline may have long forgotten."""
    if not (detector.creep_factor and history.anchor and len(history.values) >= ANCHOR_STEPS):
        return None
    best, level = history.anchor.value, detector.level(history.values[-ANCHOR_STEPS:])
    if not detector.matters(level, best, detector.creep_factor):
        return None
    halfway = detector.scaled((best + level) / 2, history.independent_samples)
    return Finding("creep", FIRING_STEPS, best, halfway)

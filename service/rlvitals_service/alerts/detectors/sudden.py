"""Spikes and shifts: the latest steps against those just before them."""

import math
from statistics import fmean, median

from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.noise import Contrast, small_sample_factor, winsorised_rms
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.detectors.track import History

_SHORTEST_HISTORY = 5
_REFERENCE_STEPS = 15  # A jump is measured from this many steps, so that slow wander cancels.
_STREAK_P_VALUE = 1e-5


def spike_or_shift(detector: Detector, history: History) -> Finding | None:
    if history.span < detector.min_change:
        return None
    for window in detector.windows:
        if finding := _jump_in_window(detector, history, window):
            return finding
    return None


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
    factor = 1.0 if before >= detector.warm_up else detector.warm_up_factor
    if factor is None or before < _SHORTEST_HISTORY:
        return None
    reference = max(_REFERENCE_STEPS, 2 * window)
    baseline = detector.level(values[max(0, before - reference) : before])
    latest = values[before:]
    if not (
        detector.matters(detector.level(latest), baseline, factor)
        and detector.matters(median(latest), baseline)
    ):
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
    past = contrast.scaled(points[:before])

    def typical_jump(width: int) -> float:
        return winsorised_rms([jump(past, end, width) for end in range(width + 2, before + 1)])

    noise = max(typical_jump(1), floor) * averaging
    margin = margin_for(max(noise, typical_jump(window)) if window > 1 else noise)
    if rise <= margin:
        return None
    calm_below = detector.scaled(baseline, history.independent_samples) + margin / 2
    return Finding("spike" if window == 1 else "shift", window, baseline, calm_below)

"""Telling when a change has ended."""

from rlvitals_service.alerts.detectors import limit
from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import RELAPSE_STEPS, Track

CALM_STEPS = 4


def shows(detector: Detector, finding: Finding, value: float) -> bool:
    """Whether one step's value still shows the change that was found."""
    if detector.limit is not None and detector.sign * (value - detector.limit) > 0:
        return True
    return finding.baseline is not None and detector.matters(value, finding.baseline, factor=0.5)


def advance(detector: Detector, track: Track, finding: Finding, point: Observation) -> bool:
    """Add a point to a firing track. Return whether it has been calm for long enough to end."""
    track.add_firing(point)
    level = detector.level([each.value for each in track.while_firing[-finding.window :]])
    if finding.baseline is None:
        elevated = limit.is_near(detector, point.value if detector.limit_steps else level)
    else:
        stands_out = detector.scaled(level, point.independent_samples) > finding.calm_below
        elevated = stands_out and detector.matters(level, finding.baseline, factor=0.5)
    is_calm = not elevated and not limit.check(detector, track.while_firing)
    track.calm_steps = track.calm_steps + 1 if is_calm else 0
    return track.calm_steps >= (RELAPSE_STEPS if track.relapsed else CALM_STEPS)

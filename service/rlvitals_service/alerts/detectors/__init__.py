"""Telling a real change in one series from its noise, which is learnt from its own history.

Everything here is pure, and knows neither a rule nor a metric. To add a shape of change, write a
function like those in `_TESTS`, give it a setting in `Detector`, and list it there.
"""

from rlvitals_service.alerts.detectors import gradual, limit, sudden
from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import History, Track

# The first test that finds something names the change.
_TESTS = (
    sudden.spike_or_shift,
    sudden.breakout,
    gradual.ramp,
    sudden.streak,
    gradual.creep,
    gradual.climb,
    limit.past_limit,
)


def detect(detector: Detector, track: Track, point: Observation) -> Finding | None:
    """The change that a new point shows against the track's baseline, if there is one."""
    history = History(track, point)
    for test in _TESTS:
        if finding := test(detector, history):
            return finding
    return None

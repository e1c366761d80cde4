"""Fixed limits, which need no history."""

import math
from collections.abc import Sequence

from rlvitals_service.alerts.detectors import sample_size
from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.scales import Observation, noise_floor, stabilise
from rlvitals_service.alerts.detectors.track import FIRING_STEPS, History

_SHORTEST_WINDOW, _WINDOW, _LONG_WINDOW = 3, 5, 10
_SIGMAS = 2
_NEAR = 0.2  # Of the limit.
_OFTEN = 5  # Of the last `FIRING_STEPS`.
_FAR = 10  # Times the limit.


def past_limit(detector: Detector, history: History) -> Finding | None:
    return check(detector, history.points)


def check(detector: Detector, points: Sequence[Observation]) -> Finding | None:
    """Whether the last of these points are past the detector's limit."""
    limit, latest, sign = detector.limit, points[-1], detector.sign
    if limit is None or sign * (latest.value - limit) <= 0:
        return None
    if steps := detector.limit_steps:
        recent = points[-steps:]
        if len(recent) < steps or any(sign * (each.value - limit) <= 0 for each in recent):
            return None
        return Finding("level", steps, None)
    return (
        _lasting(detector, limit, points, _WINDOW)
        or _lasting(detector, limit, points, _LONG_WINDOW)  # For a small batch.
        or _often(detector, limit, points[-FIRING_STEPS:])
        or _far(detector, limit, latest)
    )


def _lasting(
    detector: Detector, limit: float, points: Sequence[Observation], window: int
) -> Finding | None:
    """The median of a few steps passes the limit by more than sampling noise."""
    recent, latest, sign = points[-window:], points[-1], detector.sign
    level = sorted(sign * each.value for each in recent)[(len(recent) - 1) // 2] * sign
    noise = noise_floor(detector.scale, latest.independent_samples) / math.sqrt(len(recent))
    excess = sign * (stabilise(detector.scale, level) - stabilise(detector.scale, limit))
    if len(recent) < _SHORTEST_WINDOW or excess <= _SIGMAS * noise:
        return None
    if detector.lacks_sample_size(latest):
        samples = len(recent) * sample_size.estimate(points[:-window], recent)
        if sample_size.z_against(limit, level, samples) <= _SIGMAS:
            return None
    return Finding("level", len(recent), None)


def _often(detector: Detector, limit: float, recent: Sequence[Observation]) -> Finding | None:
    """Many steps pass the limit. A tiny batch does so by chance, so the mean must be near it."""
    excesses = [detector.sign * (each.value - limit) for each in recent]
    passed = [index for index, excess in enumerate(excesses) if excess > 0]
    room = min(limit, 1 - limit) if detector.scale == "share" else abs(limit)
    if len(recent) < FIRING_STEPS or len(passed) < _OFTEN:
        return None
    if sum(excesses) / len(excesses) <= -_NEAR * room:
        return None
    return Finding("level", len(recent) - passed[0], None)


def _far(detector: Detector, limit: float, latest: Observation) -> Finding | None:
    """One step is enough when it is an order of magnitude past the limit."""
    is_far = detector.scale == "log" and not detector.falling and latest.value > _FAR * limit
    return Finding("level", 1, None) if is_far else None


def is_near(detector: Detector, level: float) -> bool:
    """A limit that allows for noise must be left by a margin, so that its alert can't flap."""
    if (limit := detector.limit) is None:
        return False
    margin = 0.0 if detector.limit_steps else _NEAR * abs(limit)
    return detector.sign * (level - limit) > -margin

"""Finding the part of a batch that a change is in, if any part stands out from the noise."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from rlvitals_service.alerts.detect import Detector, scaled_value
from rlvitals_service.alerts.scales import Point, least_noise

_LEAST_SHARE = 0.5
_TIMES_THE_REST = 2.5
_LOG_NOISE = 0.15  # A part of a batch is noisier than the whole that `least_noise` is for.


class Part(NamedTuple):
    """One rank, or one value of a label, during a change.

    Attributes:
        weight: Its observations.
        error: The standard error of `mean`, if known.
        units: Its independent draws, for a share.
        before: Its means at some steps before the change.
    """

    weight: float
    mean: float
    error: float
    units: float
    before: Sequence[float]


class Verdict(NamedTuple):
    """The parts that stand out, most first, with their `share` of the change and their z-score."""

    values: list[str]
    share: float
    score: float


def find(detector: Detector, parts: Mapping[str, Part], baseline: float) -> Verdict | None:
    """`baseline` stands in for a part with no history, such as a new policy version."""
    # What is always exactly zero, such as approxkl in a batch's first update, could not have risen.
    if detector.scale == "log":
        parts = {name: part for name, part in parts.items() if part.mean or any(part.before)}
    if len(parts) < 2:
        return None
    usual = {n: sum(p.before) / len(p.before) if p.before else baseline for n, p in parts.items()}
    shifts = {
        n: _scale(detector, p.mean, p) - _scale(detector, usual[n], p) for n, p in parts.items()
    }
    ordered = sorted(shifts.values())
    typical = median(ordered[:-1])
    wander = _wander(detector, parts, usual)
    # Among many parts the highest is high by chance, so the bar rises with their number.
    bar = math.sqrt(2 * math.log(len(parts))) + 1.75
    scores = {n: (shifts[n] - typical) / max(wander, _noise(detector, p)) for n, p in parts.items()}
    chosen = sorted((name for name in parts if scores[name] > bar), key=lambda n: -scores[n])
    if not chosen:
        return None

    excess = {n: detector.sign * (p.mean - usual[n]) * p.weight for n, p in parts.items()}
    inside, weight = sum(excess[n] for n in chosen), sum(parts[n].weight for n in chosen)
    outside = max(0.0, sum(excess.values()) - inside)
    rest = sum(part.weight for part in parts.values()) - weight
    if inside <= 0 or inside * rest < _TIMES_THE_REST * outside * weight:
        return None
    share = inside / (inside + outside)
    return Verdict(chosen, share, scores[chosen[0]]) if share >= _LEAST_SHARE else None


def _scale(detector: Detector, value: float, part: Part) -> float:
    return scaled_value(detector, value, Point(0, value, part.units))


def _noise(detector: Detector, part: Part) -> float:
    if detector.scale == "share":
        return math.sqrt(2) * least_noise("share", part.units)  # Of a difference of two.
    if detector.scale == "log":
        return max(_LOG_NOISE, part.error / part.mean if part.mean > 0 else 0.0)
    return max(part.error, 0.05 * abs(part.mean), 1e-12)


def _wander(detector: Detector, parts: Mapping[str, Part], usual: Mapping[str, float]) -> float:
    """How much a typical part moved from step to step before the change."""
    spreads = [
        math.hypot(
            *(_scale(detector, m, part) - _scale(detector, usual[name], part) for m in part.before)
        )
        / math.sqrt(len(part.before) - 1)
        for name, part in parts.items()
        if len(part.before) > 1
    ]
    return median(spreads) if spreads else 0.0

"""Finding the ranks or slices that a change is in, if any stand out from the noise."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from rlvitals.catalog import LENGTH_LABEL
from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.evidence import RANK_LABEL, STEPS_COMPARED, Evidence
from rlvitals_service.alerts.location import Location, Suspects

ASSUMED_SAMPLES = 200.0
_MANY_RANKS = 128  # With more, one earlier step is read, since every rank's record is decoded.
_LEAST_SHARE = 0.5  # Of the change, that the suspects must hold.
_TIMES_THE_REST = 2.5  # How much further than the other parts they must have moved.
_LOG_NOISE = 0.15  # A part of a batch is noisier than the whole that `noise_floor` is for.


class PartStats(NamedTuple):
    """One rank, or one value of a label, during a change.

    Attributes:
        weight: Its number of observations.
        before: Its means at some steps before the change.
    """

    weight: float
    mean: float
    standard_error: float
    independent_samples: float
    before: Sequence[float]


def locate(
    evidence: Evidence,
    metric: str,
    detector: Detector,
    independent_samples: float | None = None,
    sized_by: str | None = None,
) -> Location:
    """Split a metric's change by rank and by each label, and see which parts stand out.

    Args:
        independent_samples: For a share, the number behind all the steps that show the change.
        sized_by: A metric whose counts say how those are divided among the parts, if not its own.
    """
    if not any(each.observations for each in evidence.during(metric).values()):
        return Location()
    baseline = evidence.baseline(metric)
    found, compared = [], False
    for label in (RANK_LABEL, *sorted(evidence.reader.labels())):
        parts = _split(evidence, metric, label, independent_samples, sized_by)
        compared |= bool(parts)
        suspects = find(detector, label, parts, baseline)
        if suspects and UNLABELLED not in suspects.values:
            found.append(suspects)
    # Length goes with many things, so it is the likeliest only when nothing else stands out.
    found.sort(key=lambda each: (each.label == LENGTH_LABEL, -each.z_score))
    return Location(found, compared)


def find(
    detector: Detector, label: str, parts: Mapping[str, PartStats], baseline: float
) -> Suspects | None:
    """`baseline` stands in for a part with no history, such as a new policy version."""
    # What is always exactly zero, such as approxkl in a batch's first update, could not have risen.
    if detector.scale == "log":
        parts = {name: part for name, part in parts.items() if part.mean or any(part.before)}
    if len(parts) < 2:
        return None
    baselines = {
        name: sum(part.before) / len(part.before) if part.before else baseline
        for name, part in parts.items()
    }
    z_scores = _z_scores(detector, parts, baselines)
    # Among many parts the highest is high by chance, so the threshold rises with their number.
    threshold = math.sqrt(2 * math.log(len(parts))) + 1.75
    chosen = [name for name in parts if z_scores[name] > threshold]
    if not chosen:
        return None
    chosen.sort(key=lambda name: -z_scores[name])

    excess = {
        name: detector.sign * (part.mean - baselines[name]) * part.weight
        for name, part in parts.items()
    }
    inside = sum(excess[name] for name in chosen)
    outside = max(0.0, sum(excess.values()) - inside)
    inside_weight = sum(parts[name].weight for name in chosen)
    outside_weight = sum(part.weight for part in parts.values()) - inside_weight
    if inside <= 0 or inside * outside_weight < _TIMES_THE_REST * outside * inside_weight:
        return None
    share = inside / (inside + outside)
    return Suspects(label, chosen, share, z_scores[chosen[0]]) if share >= _LEAST_SHARE else None


def _split(
    evidence: Evidence, metric: str, label: str, samples: float | None, sized_by: str | None
) -> dict[str, PartStats]:
    """A metric's parts by one label. It is empty unless there are at least two to compare."""
    now = {name: each for name, each in evidence.during(metric, label).items() if each.observations}
    if len(now) < 2:
        return {}
    before = evidence.before(metric, label, 1 if len(now) > _MANY_RANKS else STEPS_COMPARED)
    sizes = evidence.during(sized_by, label) if sized_by and samples else {}
    sizes = sizes if sizes.keys() >= now.keys() else now
    total = sum(each.observations for each in sizes.values()) or 1.0
    return {
        name: PartStats(
            weight=each.observations,
            mean=each.mean,
            standard_error=each.standard_error,
            independent_samples=(samples or ASSUMED_SAMPLES) * sizes[name].observations / total,
            before=before.get(name, []),
        )
        for name, each in now.items()
    }


def _z_scores(
    detector: Detector, parts: Mapping[str, PartStats], baselines: Mapping[str, float]
) -> dict[str, float]:
    """How much further each part moved than a typical one, in units of its noise."""

    def shift(name: str, value: float) -> float:
        samples = parts[name].independent_samples
        return detector.scaled(value, samples) - detector.scaled(baselines[name], samples)

    shifts = {name: shift(name, part.mean) for name, part in parts.items()}
    typical = median(sorted(shifts.values())[:-1])
    deviations = [
        math.hypot(*(shift(name, mean) for mean in part.before)) / math.sqrt(len(part.before) - 1)
        for name, part in parts.items()
        if len(part.before) > 1
    ]
    wander = median(deviations) if deviations else 0.0  # From step to step, before the change.
    return {
        name: (shifts[name] - typical) / max(wander, _sampling_noise(detector, part))
        for name, part in parts.items()
    }


def _sampling_noise(detector: Detector, part: PartStats) -> float:
    if detector.scale == "share":  # The noise of a difference of two shares.
        return math.sqrt(2) * noise_floor("share", part.independent_samples)
    if detector.scale == "log":
        return max(_LOG_NOISE, part.standard_error / part.mean if part.mean > 0 else 0.0)
    return max(part.standard_error, 0.05 * abs(part.mean), 1e-12)

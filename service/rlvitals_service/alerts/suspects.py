"""Finding where a change is: in some ranks or slices, in a few tokens, or everywhere."""

import math
from collections import Counter
from dataclasses import replace
from statistics import median

from rlvitals import catalog
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts.comparison import Comparison, PartStats
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import RANK_LABEL, Evidence, Moments, add_up
from rlvitals_service.alerts.location import FewTokens, Location, Suspects, is_version

ASSUMED_SAMPLES = 200.0
_ASSUMED_SEQUENCES = 128  # In a step whose sequences no metric counts.
_SEQUENCE_COUNTERS = ("seq_rejection_fraction", "response_length", "reward")
_MANY_RANKS = 128  # With more, their own pasts are not read, since every record is decoded.
_FEW_TOKENS = 20
_MANY_TOKENS = 1000
_ONLY_SOME_LENGTHS = 0.8  # Length goes with many things, so it must hold this share of a change.
_SLICEABLE = ("tokens", "sequences", "rollouts")  # A metric over anything else has no slices.
_COMPACTED = "these steps' values by rank were compacted away. A live alert has them."


def locate(
    evidence: Evidence,
    metric: str,
    detector: Detector,
    independent_samples: float | None = None,
    sized_by: str | None = None,
    *,
    is_of_samplers: bool = False,
) -> Location:
    """Split a metric's change by rank and by each label, and see which parts stand out.

    Args:
        independent_samples: For a share, the number behind all the steps that show the change.
        sized_by: A metric whose counts say how those are divided among the parts, if not its own.
        is_of_samplers: One sampler could cause it, so it is everywhere only if they were compared.
    """
    if evidence.level(metric) is None:
        return Location()
    samples = independent_samples or _sequences(evidence, metric)
    healthy = evidence.before(metric).get(UNLABELLED)
    dispersion = median(each.dispersion for each in healthy) if healthy else None
    # On a log scale, `min_change` would hide that the other parts have risen too.
    ruler = replace(detector, min_change=0.0) if detector.scale == "log" else detector
    # With no healthy step, parts are measured from zero, which even a healthy one is well above.
    healthy_up_to = -math.inf if healthy or detector.falling else detector.clearly_healthy
    found, spread, unclear = [], {}, []
    for label in (RANK_LABEL, *sorted(evidence.reader.labels())):
        if not (parts := _split(evidence, metric, detector, label, samples, sized_by)):
            continue
        baseline = _baseline(evidence, metric, detector, parts)
        comparison = Comparison(ruler, parts, baseline, dispersion, healthy_up_to)
        suspects = comparison.suspects(label)
        if suspects and UNLABELLED not in suspects.values:
            found.append(suspects)
        elif label != LENGTH_LABEL:  # A bad sampler or task has responses of every length.
            if suspects or not comparison.is_spread():
                unclear.append(label)
            else:
                spread[label] = len(parts)
    # Length is named only when nothing else stands out.
    found = [each for each in found if each.label != LENGTH_LABEL] or [
        each for each in found if each.share >= _ONLY_SOME_LENGTHS
    ]
    if found:
        return Location(sorted(found, key=lambda each: -each.z_score))
    if few_tokens := _few_tokens(evidence, metric, detector):
        return Location(few_tokens=few_tokens)
    if doubt := _doubt(evidence, metric, spread, unclear, is_of_samplers):
        return Location(doubt=doubt)
    return Location(across=[_parts_in_words(label, count) for label, count in spread.items()])


def locate_nonfinite(evidence: Evidence, metric: str) -> Location:
    """Any such value is a fault, so the suspects are simply the ranks that have one."""
    counts = {rank: each.nonfinite for rank, each in evidence.during(metric, RANK_LABEL).items()}
    if UNLABELLED in counts:
        return Location(doubt=_COMPACTED)
    ranks = sorted((rank for rank in counts if counts[rank]), key=lambda rank: -counts[rank])
    if len(counts) < 2 or not ranks:
        return Location()
    if len(ranks) == len(counts):
        return Location(across=[_parts_in_words(RANK_LABEL, len(ranks))])
    return Location([Suspects(RANK_LABEL, ranks, share=1.0, z_score=math.inf)])


def _split(
    evidence: Evidence,
    metric: str,
    detector: Detector,
    label: str,
    samples: float,
    sized_by: str | None,
) -> dict[str, PartStats]:
    """A metric's parts by one label. It is empty unless some step has two to compare."""
    steps = evidence.by_step(metric, label)
    now = {name: each for name, each in evidence.during(metric, label).items() if each.observations}
    if label == RANK_LABEL:
        now.pop(UNLABELLED, None)  # Compacted steps.
    if len(now) < 2:
        return {}
    # A version's own past is no baseline, since it grows staler at each step.
    is_many_ranks = label == RANK_LABEL and len(now) > _MANY_RANKS
    earlier = {} if is_version(label) or is_many_ranks else evidence.before(metric, label)
    before = {name: [each.mean for each in earlier.get(name, ())] for name in now}
    sizes = evidence.during(sized_by, label) if sized_by else {}
    sizes = sizes if sizes.keys() >= now.keys() else now
    total = sum(each.observations for each in sizes.values()) or 1.0
    parts = {
        name: PartStats(steps[name], before[name], samples * sizes[name].observations / total)
        for name, each in now.items()
        if not _could_not_move(detector, label, name, each, before[name])
    }
    parts_by_step = Counter(step for part in parts.values() for step in part.steps)
    return parts if max(parts_by_step.values(), default=0) > 1 else {}


def _could_not_move(
    detector: Detector, label: str, value: str, now: Moments, before: list[float]
) -> bool:
    """Such a part clears nobody: in a batch's first update, the policy is still the old one."""
    if (label, value) == ("update", "0"):
        return not detector.matters(now.mean, median(before or [0.0]), factor=0.5)
    return detector.scale == "log" and not now.mean and not any(before)


def _baseline(
    evidence: Evidence, metric: str, detector: Detector, parts: dict[str, PartStats]
) -> float:
    """With no healthy step, a high value is measured from zero and a low one from the best part."""
    if (baseline := evidence.baseline(metric)) is not None:
        return baseline
    return max(add_up(p.steps.values()).mean for p in parts.values()) if detector.falling else 0.0


def _sequences(evidence: Evidence, metric: str) -> float:
    """How many sequences lie behind the steps that show the change."""
    counters = filter(None, map(evidence.step.stats.get, _SEQUENCE_COUNTERS))
    per_step = next((c.count for c in counters if c.count > c.batches), _ASSUMED_SEQUENCES)
    return per_step * len(evidence.by_step(metric)[UNLABELLED])


def _few_tokens(evidence: Evidence, metric: str, detector: Detector) -> FewTokens | None:
    """Whether a handful of tokens hold most of the latest step's rise."""
    known = catalog.describe(metric)
    if not known or known.over != "tokens" or known.fraction or known.signed or detector.falling:
        return None
    _, now = max(evidence.by_step(metric)[UNLABELLED].items())
    baseline = evidence.baseline(metric)
    excess = now.total - (baseline or 0.0) * now.observations
    if now.observations < _MANY_TOKENS or not 0 < excess < _FEW_TOKENS * now.highest:
        return None
    # No value is above the highest, so the values that make up m2 add up to at least this.
    held = max(now.highest, now.m2 / now.highest)
    if held <= excess / 2:
        return None
    rest = (now.total - held) / now.observations
    is_steady = baseline is not None and not detector.matters(rest, baseline, factor=0.5)
    return FewTokens(int(now.observations), min(1.0, now.highest / excess), is_steady)


def _doubt(
    evidence: Evidence,
    metric: str,
    spread: dict[str, int],
    unclear: list[str],
    is_of_samplers: bool,
) -> str | None:
    """Why a change with no suspects can't be called everywhere, and how to find out."""
    if unclear:
        label = unclear[0]
        return f"it is uneven by {label}, but that may be chance. Watch the chart by {label}."
    if RANK_LABEL in spread or "sampler" in spread:
        return None
    if UNLABELLED in evidence.by_step(metric, RANK_LABEL):
        return _COMPACTED
    known = catalog.describe(metric)
    is_sliceable = not spread and known and any(each in known.over for each in _SLICEABLE)
    if (is_of_samplers or is_sliceable) and evidence.reader.is_imported_average(metric):
        return "the file has only an average for each step."
    if is_of_samplers:
        return "one rank reports for all samplers. Label sequences by sampler to find out."
    if is_sliceable:
        return "one rank reports it, with no slices. Label sequences by task to find out."
    return None


def _parts_in_words(label: str, count: int) -> str:
    return f"{count:,} ranks" if label == RANK_LABEL else f"{count:,} values of {label}"

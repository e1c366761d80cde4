"""Where a mismatch between sampler and trainer is, and what to do about it."""

from dataclasses import replace

from rlvitals.catalog import CRITERION_PREFIX, LENGTH_LABEL
from rlvitals_service.alerts import phrases, suspects
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import RANK_LABEL, Evidence, add_up
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules import causes, update
from rlvitals_service.alerts.rules.advice import for_slices, includes_fresh_samples
from rlvitals_service.alerts.rules.signals import KL_RISES, SEQUENCE_MASK_RATE

_STEADY = 1.3  # Under this multiple of its usual level, a measure of the gap explains little.
_UNCHANGED = 1.1
_HIGH_K3 = 0.1  # A k3 this high explains any correction, whether or not it has risen.
_CHECK_SAMPLERS = (
    "Check that the samplers use the trainer's temperature, top-p and precision, "
    "and get new weights."
)
_CHECK_TOKENS = (
    "Read the worst sequences, and check for a made-up log-prob, such as on an added end token."
)


def locate_mismatch(
    evidence: Evidence,
    metric: str,
    detector: Detector,
    samples: float | None,
    sized_by: str | None = None,
) -> Location:
    """Find the suspects, and compare their k3 with the other parts'."""
    location = suspects.locate(evidence, metric, detector, samples, sized_by, is_of_samplers=True)
    # A share of a few sequences is coarse, and k3 has heavy tails, so ask the steadier measures.
    for measure in ("k3", "abs_log_ratio"):
        if measure != metric and not _has_source(location) and _has_risen(evidence, measure):
            steadier = suspects.locate(evidence, measure, KL_RISES, is_of_samplers=True)
            if _has_source(steadier) or (steadier.suspects and not _has_lengths(evidence, metric)):
                location = replace(steadier, noun=f"the rise in {measure}")
    if location.few_tokens and _has_risen(evidence, "abs_log_ratio") is False:
        return replace(location, few_tokens=location.few_tokens._replace(rest_is_steady=True))
    if (first := location.likeliest) is None:
        return location
    parts, values = evidence.during("k3", first.label), set(first.values)
    inside = add_up(each for value, each in parts.items() if value in values)
    outside = add_up(each for value, each in parts.items() if value not in values)
    has_both = inside.observations and outside.mean > 0
    return replace(location, k3_ratio=inside.mean / outside.mean if has_both else None)


def locate_mask_rate(
    evidence: Evidence, metric: str, detector: Detector, samples: float | None
) -> Location:
    """Also name the criterion that gave half the rise, and 1.5 times as much as any other."""
    location = locate_mismatch(evidence, metric, detector, samples, SEQUENCE_MASK_RATE)
    rises = {
        name.removeprefix(CRITERION_PREFIX): rise
        for name in evidence.reader.metrics()
        if name.startswith(CRITERION_PREFIX) and (rise := evidence.rise(name)) is not None
    }
    if location.noun or not rises or (whole := evidence.rise(metric)) is None:
        return location
    top, *others = sorted(rises, key=lambda name: (-rises[name], name))
    if rises[top] >= max([whole / 2, *(1.5 * rises[name] for name in others)]):
        return replace(location, criterion=top, among_criteria=bool(others))
    return location


def locate_k3_instead(evidence: Evidence, *_own: object) -> Location:
    """An effective sample size has no parts, but the mismatch that lowers it does."""
    has_risen = _has_risen(evidence, "k3")
    if has_risen is False or evidence.level("k3") is None:
        return Location(doubt="it has no parts. Check is_weight by rank and by slice.")
    location = locate_mismatch(evidence, "k3", KL_RISES, None)
    return replace(location, noun=location.noun or ("the rise in k3" if has_risen else "k3"))


def advise_on_mismatch(location: Location, evidence: Evidence) -> str:
    if tokens := location.few_tokens:
        if tokens.rest_is_steady:
            return f"The other tokens are as usual. {_CHECK_TOKENS}"
        return f"{_CHECK_TOKENS} {_CHECK_SAMPLERS}"
    if (first := location.likeliest) is None:
        return _blame_updates(evidence) or _CHECK_SAMPLERS
    its = "its" if first.is_singular else "their"
    if first.label == LENGTH_LABEL:
        return "Check what depends on position: a sliding window, position ids and context length."
    if first.label == RANK_LABEL:
        return f"Check that {its} sampler gets new weights."
    if includes_fresh_samples(first.label, first.values):
        return f"A lag of 0 is not stale. {_CHECK_SAMPLERS}"
    advice = for_slices(first.label, first.values)
    return advice or f"Check {its} chat template, tokenisation and sampling settings."


def advise_on_correction(location: Location, evidence: Evidence) -> str:
    """A correction can also cost more because its threshold or the responses' length changed."""
    first = location.likeliest
    k3_stands_out = (location.k3_ratio or 0.0) >= _STEADY
    if first and not k3_stands_out and first.label == LENGTH_LABEL:
        return "Check whether the criterion grows with length, as a sum or a maximum does."
    factor, is_high = evidence.times_usual("k3"), (evidence.level("k3") or 0.0) >= _HIGH_K3
    if factor is None or factor >= _STEADY or is_high or k3_stands_out:
        return advise_on_mismatch(location, evidence)
    if first is None and (advice := _blame_updates(evidence)):
        return advice
    check = "check for a changed threshold, or for longer responses."
    if factor < _UNCHANGED:
        return f"k3 has not risen: {check}"
    return f"k3 is only {factor:.1f} times its usual level: {check} {_CHECK_SAMPLERS}"


def is_generic(advice: str) -> bool:
    """Whether advice only lists what to check, because nothing pointed anywhere."""
    return advice.endswith(_CHECK_SAMPLERS)


def is_steady(k3: float, usual: float) -> bool:
    return k3 < min(_STEADY * usual, _HIGH_K3)


def _blame_updates(evidence: Evidence) -> str | None:
    """Large updates leave any sampler further behind, but a starved batch also makes them large."""
    if advice := update.raised_learning_rate(evidence):
        return advice
    if not (factor := update.large_approxkl_rise(evidence)):
        followed = causes.followed_updates(evidence)
        return followed and f"{followed} If the gap lasts, check the samplers' settings too."
    if not update.starving_mask_rate(evidence):
        return update.update_cause(evidence)
    if evidence.times_usual("lr"):  # It is known, and has not risen.
        return None
    fact = phrases.times_usual("approxkl", factor)
    return f"{_CHECK_SAMPLERS} {fact} too: if that rose first, lower the learning rate."


def _has_source(location: Location) -> bool:
    """Whether it has suspects other than a length, which says little of a fault's source."""
    return location.likeliest is not None and location.likeliest.label != LENGTH_LABEL


def _has_lengths(evidence: Evidence, metric: str) -> bool:
    """Only a few metrics are split by length. The others have to go by k3's split."""
    return len(evidence.during(metric, LENGTH_LABEL)) > 1


def _has_risen(evidence: Evidence, metric: str) -> bool | None:
    """None where there is no baseline to tell by."""
    factor = evidence.times_usual(metric)
    return None if factor is None else factor >= _STEADY

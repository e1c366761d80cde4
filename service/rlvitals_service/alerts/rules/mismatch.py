"""Rules on the mismatch between sampler and trainer, and on what correcting it costs."""

from collections.abc import Mapping
from dataclasses import replace

from rlvitals.catalog import CRITERION_PREFIX, LENGTH_LABEL
from rlvitals.summary import Summary
from rlvitals_service.alerts import suspects
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import RANK_LABEL, Evidence, add_up
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules import update
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import (
    KL_RISES,
    KL_SPIKES,
    MASK_RATE,
    SEQUENCE_MASK_RATE,
    SHARE_RISES,
    WatchedMetric,
    in_clusters_of,
    is_counted,
    watch,
)

_UNEVEN_LENGTHS = 2  # Long sequences dominate a token share, as if there were half as many.
_STEADY_K3 = 1.3  # Under this multiple of its usual level, k3 has not risen.
_TOKENS_LOST = replace(SHARE_RISES, limit=0.3, creep_factor=5, climb_factor=5)
_K3_RISES = replace(KL_RISES, min_change=0.001, limit=0.1, creep_factor=10, climb_factor=2)
_K3_SPIKES = replace(KL_SPIKES, min_change=0.01)
_CHECK_SAMPLERS = (
    "Check that the samplers use the trainer's temperature, top-p and precision, "
    "and get new weights."
)


def _mask_rate_samples(tokens: Summary, stats: Mapping[str, Summary]) -> float | None:
    """Tokens are rejected in runs, up to a whole sequence, so the samples go by sequences."""
    sequences = stats.get(SEQUENCE_MASK_RATE)
    if not sequences or not is_counted(sequences):
        return None
    touched = sequences.mean or 0.0
    lost_of_each = min(1.0, (tokens.mean or 0.0) / touched) if touched > 0 else 1.0
    return sequences.count / (_UNEVEN_LENGTHS * max(lost_of_each, 0.01))


def _locate_with_k3(
    evidence: Evidence,
    metric: str,
    detector: Detector,
    samples: float | None,
    sized_by: str | None = None,
) -> Location:
    """Find the suspects, and compare their k3 with the other parts'."""
    location = suspects.locate(evidence, metric, detector, samples, sized_by)
    if (first := location.likeliest) is None:
        return location
    parts = evidence.during("k3", first.label)
    inside = add_up(each for value, each in parts.items() if value in first.values)
    outside = add_up(each for value, each in parts.items() if value not in first.values)
    return replace(location, k3_ratio=inside.mean / outside.mean if outside.mean > 0 else None)


def _locate_mask_rate(
    evidence: Evidence, metric: str, detector: Detector, samples: float | None
) -> Location:
    """Also name the criterion that gave half the rise, and 1.5 times as much as any other."""
    location = _locate_with_k3(evidence, metric, detector, samples, SEQUENCE_MASK_RATE)
    rises = {
        name.removeprefix(CRITERION_PREFIX): rise
        for name in evidence.reader.metrics()
        if name.startswith(CRITERION_PREFIX) and (rise := evidence.rise(name)) is not None
    }
    if not rises or (whole := evidence.rise(metric)) is None:
        return location
    top, *others = sorted(rises, key=lambda name: (-rises[name], name))
    if rises[top] >= max([whole / 2, *(1.5 * rises[name] for name in others)]):
        return replace(location, criterion=top, among_criteria=bool(others))
    return location


def _locate_k3_instead(evidence: Evidence, *_own: object) -> Location:
    """An effective sample size has no parts, but the mismatch that lowers it does."""
    return replace(_locate_with_k3(evidence, "k3", _K3_RISES, None), noun="the rise in k3")


def _advise_on_source(location: Location, evidence: Evidence) -> str | None:
    """Advice for a mismatch that is in some ranks or slices, or that large updates explain."""
    if (first := location.likeliest) and first.label != LENGTH_LABEL:
        its = "its" if len(first.values) == 1 else "their"
        if first.label == RANK_LABEL or "version" in first.label.lower():
            return f"Check that {its} sampler gets new weights."
        return f"Check {its} chat template, tokenisation and sampling settings."
    if factor := update.large_approxkl_rise(evidence):
        fact = f"approxkl is {factor:.0f} times its usual level too"
        if update.starving_mask_rate(evidence):
            return f"{_CHECK_SAMPLERS} {fact}: if that rose first, lower the learning rate."
        return f"{fact}. {update.SHRINK_UPDATES}"
    return None


def _advise_on_k3(location: Location, evidence: Evidence) -> str:
    return _advise_on_source(location, evidence) or _CHECK_SAMPLERS


def _advise_on_correction(location: Location, evidence: Evidence) -> str:
    """A correction can also cost more because its threshold or the responses' length changed."""
    if advice := _advise_on_source(location, evidence):
        return advice
    if (factor := K3.times_baseline(evidence)) is None or factor >= _STEADY_K3:
        return _CHECK_SAMPLERS
    if location.likeliest:  # Only a slice by length is left.
        return "k3 has not risen: use a mean criterion, which does not grow with length."
    return "k3 has not risen: check for a changed threshold, or for longer responses."


MASK_RATE_RULE = SeriesRule(
    name="mask_rate",
    title="Mask rate",
    signals=(
        *watch(
            WatchedMetric(
                MASK_RATE, _mask_rate_samples, is_token_share=True, locate=_locate_mask_rate
            ),
            _TOKENS_LOST,
        ),
        # Where whole sequences are rejected, their share is the less noisy of the two.
        *watch(WatchedMetric(SEQUENCE_MASK_RATE, in_clusters_of(1)), SHARE_RISES),
    ),
    critical_from=0.5,
    advice=_advise_on_correction,
)
ZERO_WEIGHT = SeriesRule(
    name="zero_weight",
    title="Mask rate from zeroed weights",
    signals=watch(
        WatchedMetric("zero_weight_fraction", is_token_share=True, locate=_locate_with_k3),
        _TOKENS_LOST,
    ),
    critical_from=0.5,
    advice=_advise_on_correction,
)
K3 = SeriesRule(
    name="k3",
    title="k3",
    signals=(
        *watch(WatchedMetric("k3", locate=_locate_with_k3), _K3_RISES, _K3_SPIKES),
        # Both estimate the same KL, and some trainers log only this one.
        *watch(WatchedMetric("k2", stands_in_for="k3"), _K3_RISES, _K3_SPIKES),
    ),
    advice=_advise_on_k3,
)
ABS_LOG_RATIO = SeriesRule(
    name="abs_log_ratio",
    title="Log-prob gap",
    signals=watch(
        WatchedMetric("abs_log_ratio", locate=_locate_with_k3),
        replace(KL_RISES, min_change=0.03, creep_factor=3, climb_factor=2),
    ),
    advice=_advise_on_k3,
)
EFFECTIVE_SAMPLE_SIZE = SeriesRule(
    name="effective_sample_size",
    title="Effective sample size",
    signals=watch(
        WatchedMetric("effective_sample_size", is_token_share=True, locate=_locate_k3_instead),
        Detector("share", falling=True, min_change=0.15, limit=0.3),
    ),
    advice=_advise_on_correction,
)

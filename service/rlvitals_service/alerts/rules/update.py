"""Rules on the size of the policy's updates."""

from dataclasses import replace

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules.advice import for_slices
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import (
    KL_RISES,
    KL_SPIKES,
    MASK_RATE,
    WatchedMetric,
    watch,
)

_CHECK_UPDATES = "Check the learning rate, the updates per batch and gradient clipping."
_LARGE_RISE = 3.0
_LEAST_APPROXKL = 0.003  # Below this, no multiple of its usual level makes an update large.
RAISED_LR = 2.0
_STARVING_MASK_RATE = 0.5  # From here, updates are noisy enough to raise approxkl by themselves.


def large_approxkl_rise(evidence: Evidence) -> float | None:
    """approxkl as a multiple of its usual level, if that is enough to blame the updates."""
    level = evidence.level("approxkl")
    if level is not None and level < _LEAST_APPROXKL:
        return None
    factor = APPROXKL.times_baseline(evidence)
    return factor if factor and factor >= _LARGE_RISE else None


def starving_mask_rate(evidence: Evidence) -> float | None:
    """The mask rate where a change began, if it left too few tokens for a steady update."""
    rate = evidence.at_onset(MASK_RATE)
    return rate if rate and rate >= _STARVING_MASK_RATE else None


def raised_learning_rate(evidence: Evidence) -> str | None:
    """Advice, if the run reports its learning rate and that has risen."""
    if (factor := evidence.times_usual("lr")) and factor >= RAISED_LR:
        return f"{phrases.times_usual('lr', factor)}: lower the learning rate."
    return None


def update_cause(evidence: Evidence) -> str | None:
    """Advice on a symptom, if the updates are known to have grown."""
    if advice := raised_learning_rate(evidence):
        return advice
    if not (factor := large_approxkl_rise(evidence)):
        return None
    fact = phrases.times_usual("approxkl", factor)
    return _mend_mask_rate(evidence) or f"{fact}: lower the learning rate, or take fewer updates."


def advise_on_updates(location: Location, evidence: Evidence) -> str:
    """For a rule whose own metric measures the update."""
    if location.few_tokens:
        return "Look for rare tokens with an extreme ratio, and check that old_logp lines up."
    if advice := raised_learning_rate(evidence) or _mend_mask_rate(evidence):
        return advice
    if first := location.likeliest:
        # Every part shares the one optimiser, so its settings would not single any out.
        advice = for_slices(first.label, first.values)
        return advice or "Check the data there: its advantages and old_logp."
    return update_cause(evidence) or _CHECK_UPDATES


def _mend_mask_rate(evidence: Evidence) -> str | None:
    if rate := starving_mask_rate(evidence):
        shown = phrases.percent(rate)
        return f"The mask rate is {shown}, so each update rests on few tokens: mend that first."
    return None


APPROXKL = SeriesRule(
    name="approxkl",
    title="approxkl",
    signals=watch(
        # It is exactly zero at the first update on each batch.
        WatchedMetric("approxkl", skips_zero=True),
        replace(KL_RISES, min_change=_LEAST_APPROXKL, ramp_change=0.015, limit=0.2),
        replace(KL_SPIKES, min_change=0.03),
    ),
    advice=advise_on_updates,
)
CLIPFRAC = SeriesRule(
    name="clipfrac",
    title="clipfrac",
    signals=watch(
        WatchedMetric("clipfrac", is_token_share=True),
        Detector("share", min_change=0.05, min_ratio=2.5, windows=(1, 3), sigmas=6, limit=0.4),
    ),
    advice=advise_on_updates,
)

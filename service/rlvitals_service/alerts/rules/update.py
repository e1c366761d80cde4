"""Rules on the size of the policy's updates."""

from dataclasses import replace

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import (
    KL_RISES,
    KL_SPIKES,
    MASK_RATE,
    WatchedMetric,
    watch,
)

SHRINK_UPDATES = "The updates are too large: lower the learning rate, or take fewer per batch."
_LARGE_RISE = 3.0
_STARVING_MASK_RATE = 0.5  # From here, updates are noisy enough to raise approxkl by themselves.


def large_approxkl_rise(evidence: Evidence) -> float | None:
    """approxkl as a multiple of its usual level, if that is enough to blame the updates."""
    factor = APPROXKL.times_baseline(evidence)
    return factor if factor and factor >= _LARGE_RISE else None


def starving_mask_rate(evidence: Evidence) -> float | None:
    """The mask rate where a change began, if it left too few tokens for a steady update."""
    rate = evidence.at_onset(MASK_RATE)
    return rate if rate and rate >= _STARVING_MASK_RATE else None


def _advise(_location: Location, evidence: Evidence) -> str:
    if rate := starving_mask_rate(evidence):
        shown = phrases.percent(rate)
        return f"The mask rate is {shown}, so each update rests on few tokens: mend that first."
    return SHRINK_UPDATES


APPROXKL = SeriesRule(
    name="approxkl",
    title="approxkl",
    signals=watch(
        # It is exactly zero at the first update on each batch.
        WatchedMetric("approxkl", skips_zero=True),
        replace(KL_RISES, min_change=0.003, ramp_change=0.015, limit=0.2),
        replace(KL_SPIKES, min_change=0.03),
    ),
    advice=_advise,
)
CLIPFRAC = SeriesRule(
    name="clipfrac",
    title="clipfrac",
    signals=watch(
        WatchedMetric("clipfrac", is_token_share=True),
        Detector("share", min_change=0.05, min_ratio=2.5, windows=(1, 3), sigmas=6, limit=0.4),
    ),
    advice=_advise,
)

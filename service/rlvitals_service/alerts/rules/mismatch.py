"""Rules on the mismatch between sampler and trainer, and on what correcting it costs."""

from collections.abc import Mapping
from dataclasses import replace

from rlvitals.summary import Summary
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.rules.mismatch_explanation import (
    advise_on_correction,
    advise_on_mismatch,
    locate_k3_instead,
    locate_mask_rate,
    locate_mismatch,
)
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
_TOKENS_LOST = replace(SHARE_RISES, limit=0.3, creep_factor=5, climb_factor=5)
_K3_RISES = replace(KL_RISES, min_change=0.001, limit=0.1, creep_factor=10, climb_factor=2)
_K3_SPIKES = replace(KL_SPIKES, min_change=0.01)


def _mask_rate_samples(tokens: Summary, stats: Mapping[str, Summary]) -> float | None:
    """Tokens are rejected in runs, up to a whole sequence, so the samples go by sequences."""
    sequences = stats.get(SEQUENCE_MASK_RATE)
    if not sequences or not is_counted(sequences):
        return None
    touched = sequences.mean or 0.0
    lost_of_each = min(1.0, (tokens.mean or 0.0) / touched) if touched > 0 else 1.0
    return sequences.count / (_UNEVEN_LENGTHS * max(lost_of_each, 0.01))


MASK_RATE_RULE = SeriesRule(
    name="mask_rate",
    title="Mask rate",
    signals=(
        *watch(
            WatchedMetric(
                MASK_RATE, _mask_rate_samples, is_token_share=True, locate=locate_mask_rate
            ),
            _TOKENS_LOST,
        ),
        # Where whole sequences are rejected, their share is the less noisy of the two.
        *watch(WatchedMetric(SEQUENCE_MASK_RATE, in_clusters_of(1)), SHARE_RISES),
    ),
    critical_from=0.5,
    advice=advise_on_correction,
    is_diagnosed=True,
)
ZERO_WEIGHT = SeriesRule(
    name="zero_weight",
    title="Mask rate from zeroed weights",
    signals=watch(
        WatchedMetric("zero_weight_fraction", is_token_share=True, locate=locate_mismatch),
        _TOKENS_LOST,
    ),
    critical_from=0.5,
    advice=advise_on_correction,
    is_diagnosed=True,
)
K3 = SeriesRule(
    name="k3",
    title="k3",
    signals=(
        *watch(WatchedMetric("k3", locate=locate_mismatch), _K3_RISES, _K3_SPIKES),
        # Both estimate the same KL, and some trainers log only this one.
        *watch(
            WatchedMetric("k2", locate=locate_mismatch, stands_in_for="k3"), _K3_RISES, _K3_SPIKES
        ),
    ),
    advice=advise_on_mismatch,
    is_diagnosed=True,
)
ABS_LOG_RATIO = SeriesRule(
    name="abs_log_ratio",
    title="Log-prob gap",
    signals=watch(
        WatchedMetric("abs_log_ratio", locate=locate_mismatch),
        replace(KL_RISES, min_change=0.03, creep_factor=3, climb_factor=2),
    ),
    advice=advise_on_mismatch,
    is_diagnosed=True,
)
EFFECTIVE_SAMPLE_SIZE = SeriesRule(
    name="effective_sample_size",
    title="Effective sample size",
    signals=watch(
        WatchedMetric("effective_sample_size", is_token_share=True, locate=locate_k3_instead),
        Detector("share", falling=True, min_change=0.15, limit=0.3),
    ),
    advice=advise_on_correction,
    is_diagnosed=True,
)
GAP_RULES = (K3.name, ABS_LOG_RATIO.name)
"""These measure the gap itself, and the others what a correction makes of it."""

"""The built-in rules. Each holds all that is particular to it: signals, explanation and advice.

To add one, define it in the module of its family and list it in `_RULES`. Most are a `SeriesRule`.
One that is not about a series' level subclasses `StepRule`, as `nonfinite` does.
"""

from dataclasses import replace
from typing import Literal

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals_service.alerts.rules import (
    collapse,
    diagnosed,
    evaluation,
    liveness,
    mismatch,
    nonfinite,
    policy,
    rollouts,
    slices,
    stability,
    timing,
    update,
)
from rlvitals_service.alerts.rules.base import Rule
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import WatchedMetric

# In the order in which they lead an incident: causes before the symptoms that they bring.
_RULES: tuple[Rule, ...] = (
    *liveness.RULES,
    nonfinite.NONFINITE,
    rollouts.INVALID_ROLLOUTS,
    mismatch.MASK_RATE_RULE,
    mismatch.ZERO_WEIGHT,
    mismatch.K3,
    mismatch.ABS_LOG_RATIO,
    diagnosed.MISMATCH,
    update.APPROXKL,
    update.CLIPFRAC,
    mismatch.EFFECTIVE_SAMPLE_SIZE,
    stability.GRAD_NORM,
    stability.REF_K3,
    collapse.COLLAPSE,
    policy.REPETITION,
    policy.ENTROPY,
    policy.RESPONSE_LENGTH,
    policy.REWARD,
    policy.TRUNCATION,
    slices.SLICE,
    slices.REWARD_COMPONENT,
    rollouts.ZERO_ADVANTAGE,
    evaluation.EVALUATION,
    timing.SLOW_STEP,
)
BUILT_IN = {rule.name: rule for rule in _RULES}
SAMPLER_RULES = {diagnosed.MISMATCH.name} | {
    rule.name for rule in _RULES if isinstance(rule, SeriesRule) and rule.is_diagnosed
}
"""The rules whose alerts can have a `cause`."""


def worse_direction(metric: str) -> Literal["higher", "lower"] | None:
    """The way in which the built-in rules fear that a metric moves. None for both or neither."""
    if metric.startswith(CRITERION_PREFIX):
        return "higher"
    signals = (each for rule in _RULES if isinstance(rule, SeriesRule) for each in rule.signals)
    falls = {each.detector.falling for each in signals if each.metric.name == metric}
    if len(falls) != 1:
        return None
    return "lower" if falls.pop() else "higher"


def watched_metric(name: str) -> WatchedMetric:
    """A metric as the built-in rules read and explain it, for a user's rule to do the same."""
    signals = (each for rule in _RULES if isinstance(rule, SeriesRule) for each in rule.signals)
    known = next((each.metric for each in signals if each.metric.name == name), WatchedMetric(name))
    return replace(known, stands_in_for=None, skips_zero=False)  # The user's sees every value.

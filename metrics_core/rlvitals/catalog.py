"""The built-in metrics. The reference, Prometheus help and chart descriptions all come from here.

Notation: `d = logp - old_logp`, `r = e^d`, `x = logp - rollout_logp`, `ρ = e^x`, and `A` is the
advantage.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rlvitals.phases import SECONDS_PREFIX, STEP_SECONDS
from rlvitals.summary import Summary

LOG_RATIO_LIMIT = 20.0
"""Log-ratios are clamped to this size before every use but the vetoes'."""

TRAINER_ROLE, EVAL_ROLE = "trainer", "eval"
HEADLINE = ("rejection_fraction", "k3", "approxkl", "clipfrac")
LENGTH_LABEL = "response_length"
"""The slice label under which rejection and k3 are broken down by length."""
LAG_LABEL = "lag"
"""The slice label under which mismatch is broken down by the sampler's lag in policy versions."""
CRITERION_PREFIX = "rejection_fraction/"
COMPONENT_PREFIX = "reward/"
"""Starts the name of one part of the reward or, in an evaluation, of one score."""
FORMERLY_CUSTOM = (
    *("grad_norm", "lr", "repetition_fraction"),
    *("clipfrac_dual", "staleness", "weight_truncated_fraction"),
)
"""Metrics that joined the catalog after a release, and so keep the names that they had there."""


@dataclass(frozen=True)
class Metric:
    """A built-in metric.

    Attributes:
        over: The population that `count` counts.
        signed: Values may be negative.
        fraction: The mean is a share of the population.
        source: For a metric derived after pooling, the metric that it is derived from.
        derive: Its value from the source's mean and variance, as floats or NumPy arrays.
    """

    name: str
    group: str
    over: str
    formula: str
    meaning: str
    signed: bool = False
    fraction: bool = False
    source: str | None = None
    derive: Callable[[Any, Any], Any] | None = None


_DRIFT, _MISMATCH, _REJECTION = "Policy drift", "Engine mismatch", "Rejection"
_CRITIC, _ROLLOUTS, _OPTIMIZER = "Critic", "Rollouts", "Optimizer"

# fmt: off
_METRICS = (
    Metric("approxkl", _DRIFT, "tokens", "d²/2",
           "How far the policy has moved from the one that the batch was scored with."),
    Metric("clipfrac", _DRIFT, "tokens", "clipfrac_high or clipfrac_low",
           "The share of tokens on which PPO's clip binds, so that they give no gradient.",
           fraction=True),
    Metric("clipfrac_high", _DRIFT, "tokens", "A > 0 and r > 1 + high",
           "The share of tokens clipped from above.", fraction=True),
    Metric("clipfrac_low", _DRIFT, "tokens", "A < 0 and r < 1 - low",
           "The share of tokens clipped from below.", fraction=True),
    Metric("clipfrac_dual", _DRIFT, "tokens", "A < 0 and r > dual_clip",
           "The share of tokens on which the dual clip binds. They are not in clipfrac.",
           fraction=True),
    Metric("ratio_outside_fraction", _DRIFT, "tokens", "r < 1 - low or r > 1 + high",
           "The share of tokens outside the clip band, whatever their advantage.", fraction=True),
    Metric("policy_k1", _DRIFT, "tokens", "-d",
           "The signed estimate of KL(old ‖ new), which verl calls ppo_kl.", signed=True),
    Metric("policy_k3", _DRIFT, "tokens", "e^d - 1 - d",
           "The unbiased, non-negative estimate of KL(old ‖ new)."),
    Metric("ratio", _DRIFT, "tokens", "r",
           "The probability ratio of the new policy to the old."),
    Metric("entropy", _DRIFT, "tokens", "as given",
           "The entropy of the policy's next-token distribution, in nats."),
    Metric("ref_k3", _DRIFT, "tokens", "k3(ref_logp - logp)",
           "The estimate of KL(policy ‖ reference)."),
    Metric("policy_loss", _DRIFT, "tokens", "as given",
           "The policy loss, pooled over tokens.", signed=True),

    Metric("k3", _MISMATCH, "tokens", "e^x - 1 - x",
           "How far the sampler is from the trainer: KL(sampler ‖ trainer), before rejection."),
    Metric("k1", _MISMATCH, "tokens", "-x",
           "The signed estimate of KL(sampler ‖ trainer).", signed=True),
    Metric("k2", _MISMATCH, "tokens", "x²/2",
           "The squared estimate of KL(sampler ‖ trainer)."),
    Metric("abs_log_ratio", _MISMATCH, "tokens", "abs(x)",
           "The size of the gap between the sampler's log-prob and the trainer's."),
    Metric("saturated_fraction", _MISMATCH, "tokens", "abs(x) > 20",
           "The share of tokens whose log-ratio had to be clamped.", fraction=True),
    Metric("staleness", _MISMATCH, "tokens", "lag",
           "How many policy versions the sampler was behind the trainer."),

    Metric("rejection_fraction", _REJECTION, "tokens", "in mask and not kept",
           "The mask rate: the share of tokens that rejection drops from the loss.", fraction=True),
    Metric("seq_rejection_fraction", _REJECTION, "sequences", "lost at least one token",
           "The share of sequences that rejection touched.", fraction=True),
    Metric("is_weight", _REJECTION, "tokens", "the final weight",
           "The importance weight, after truncation and normalising."),
    Metric("zero_weight_fraction", _REJECTION, "tokens", "the weight is 0",
           "The share of tokens that a zero weight masks without rejecting them.", fraction=True),
    Metric("weight_truncated_fraction", _REJECTION, "tokens", "the raw weight is out of bounds",
           "The share of tokens whose importance weight a bound changed.", fraction=True),
    Metric("effective_sample_size", _REJECTION, "tokens", "mean² / (mean² + variance) of is_weight",
           "The share of the batch that is left in effect once it is weighted.", fraction=True,
           source="is_weight", derive=lambda mean, var: mean * mean / (mean * mean + var)),
    Metric("is_weight_chi2", _REJECTION, "tokens", "variance / mean² of is_weight",
           "The self-normalised χ² divergence of the weights: 0 when they are all equal.",
           source="is_weight", derive=lambda mean, var: var / (mean * mean)),

    Metric("value_loss", _CRITIC, "tokens", "max(clipped error², error²) / 2",
           "The critic's clipped squared error."),
    Metric("value_clipfrac", _CRITIC, "tokens", "clipped error² > error²",
           "The share of tokens on which the value clip binds.", fraction=True),

    Metric("reward", _ROLLOUTS, "valid rollouts", "as given",
           "The reward, leaving out rollouts that failed.", signed=True),
    Metric("invalid_fraction", _ROLLOUTS, "rollouts", "flagged invalid, or the reward is missing",
           "The share of rollouts that failed for reasons that are not the policy's.",
           fraction=True),
    Metric("zero_advantage_fraction", _ROLLOUTS, "rollouts",
           "invalid, alone, or in a group of equal rewards",
           "The share of rollouts that teach nothing.", fraction=True),
    Metric("response_length", _ROLLOUTS, "sequences", "as given",
           "The length of a response, in tokens."),
    Metric("truncated_fraction", _ROLLOUTS, "sequences", "as given",
           "The share of responses that hit the length limit.", fraction=True),
    Metric("repetition_fraction", _ROLLOUTS, "sequences",
           "in some ending of 32 or more 8-grams, at most a third are distinct",
           "The share of responses that end in a loop.", fraction=True),

    Metric("grad_norm", _OPTIMIZER, "updates", "as given",
           "The norm of the policy's gradient, before clipping."),
    Metric("lr", _OPTIMIZER, "updates", "as given",
           "The policy's learning rate."),
)
# fmt: on

METRICS = {metric.name: metric for metric in _METRICS}
DERIVED = tuple(metric for metric in _METRICS if metric.source)


def describe(name: str) -> Metric | None:
    """Look up a built-in metric, a criterion's rate, a reward component or a phase, or None."""
    if name.startswith(SECONDS_PREFIX):
        phase = f"the phase {name.removeprefix(SECONDS_PREFIX)} of a step"
        meaning = f"The seconds that a rank spent in {'a step' if name == STEP_SECONDS else phase}."
        return Metric(name, "Time", "ranks", "wall time, summed for the step", meaning)
    if name.startswith(COMPONENT_PREFIX):
        component = name.removeprefix(COMPONENT_PREFIX)
        meaning = f"The reward component or evaluation score {component}, before any weighting."
        return replace(METRICS["reward"], name=name, meaning=meaning)
    if not name.startswith(CRITERION_PREFIX):
        return METRICS.get(name)
    criterion = name.removeprefix(CRITERION_PREFIX)
    return replace(
        METRICS["rejection_fraction"],
        name=name,
        formula=f"{criterion} alone would reject it",
        meaning=f"The share of tokens that the criterion {criterion} alone would reject.",
    )


def with_derived(stats: Mapping[str, Summary]) -> dict[str, Summary]:
    """Add the metrics that exist only after pooling. Merging those again would be wrong."""
    result = dict(stats)
    for metric in DERIVED:
        source = stats.get(metric.source or "")
        if source and metric.derive and source.variance is not None and source.mean is not None:
            try:
                value = metric.derive(source.mean, source.variance)
            except ZeroDivisionError:  # Every weight is zero.
                result[metric.name] = Summary()
            else:
                result[metric.name] = Summary(source.count, value * source.count)
    return result

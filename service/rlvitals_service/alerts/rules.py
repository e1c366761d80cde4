"""The built-in rules, and what each one reads from a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from rlvitals.summary import Summary
from rlvitals_service.alerts.detect import Detector
from rlvitals_service.alerts.model import Severity
from rlvitals_service.alerts.scales import Point

TOKENS, SEQUENCES = "rejection_fraction", "seq_rejection_fraction"

# How many observations share one fate. A group's rollouts often do, and its size is not reported.
_CLUSTER_SIZES = {
    SEQUENCES: 1,
    "truncated_fraction": 1,
    "invalid_fraction": 2,
    "zero_advantage_fraction": 8,
}
_TOKEN_SHARES = (TOKENS, "zero_weight_fraction", "clipfrac", "effective_sample_size")
_UNEVEN_LENGTHS = 2  # Long sequences dominate a token share, as if there were half as many.


@dataclass(frozen=True)
class Signal:
    """A series that a rule watches. If the rule's metric is another, that must have moved too."""

    metric: str
    detector: Detector


@dataclass(frozen=True)
class Rule:
    """A rule fires when any of its signals changes. One without signals is checked by other code.

    Attributes:
        critical_from: The value from which it is critical, whatever `severity` says.
        role: The only role that it applies to.
        advice: The user's own, in place of what the diagnosis would give.
    """

    name: str
    title: str
    signals: tuple[Signal, ...] = ()
    severity: Severity = "warning"
    critical_from: float | None = None
    role: str | None = None
    advice: str | None = None

    @cached_property
    def keyed(self) -> dict[str, Signal]:
        """A key names the metric too, so that a rule edited to watch another starts afresh."""
        return {f"{self.name}:{n}:{each.metric}": each for n, each in enumerate(self.signals)}


_MASKING = Detector("share", min_change=0.015, min_ratio=1.5, sigmas=4.5, windows=(1, 3), warm_up=5)
_MASKED_TOKENS = replace(_MASKING, limit=0.3, creep=5)
_KL = Detector("log", min_ratio=3, windows=(3,), warm_up=8)
_KL_SPIKE = replace(_KL, min_ratio=10, sigmas=8, windows=(1,))
_ENTROPY = Detector("log", min_ratio=2.5, windows=(3, 5), warm_up=15, early=3)
_REWARD = Detector(
    "linear",
    falling=True,
    min_change=0.02,
    min_ratio=1.4,
    windows=(3, 10),
    warm_up=15,
    early=3,
    streak=20,
    creep=2,
)


def _rule(name: str, title: str, metric: str, *detectors: Detector) -> Rule:
    return Rule(name, title, tuple(Signal(metric, detector) for detector in detectors))


# In the order in which they lead an incident: causes before the symptoms that they bring.
_RULES = (
    Rule("silent", "Silent run", severity="critical"),
    Rule("missing_rank", "Missing rank", severity="critical"),
    Rule("stalled", "Stalled run"),
    Rule("nonfinite", "Non-finite values"),
    _rule(
        "invalid_rollouts",
        "Invalid rollouts",
        "invalid_fraction",
        replace(_MASKING, min_change=0.05, min_ratio=2, sigmas=5, limit=0.2),
    ),
    Rule(
        "mask_rate",
        "Mask rate",
        # Whole sequences are rejected, so their share is the less noisy witness.
        (Signal(TOKENS, _MASKED_TOKENS), Signal(SEQUENCES, _MASKING)),
        critical_from=0.5,
    ),
    replace(
        _rule(
            "zero_weight", "Mask rate from zeroed weights", "zero_weight_fraction", _MASKED_TOKENS
        ),
        critical_from=0.5,
    ),
    _rule(
        "k3",
        "k3",
        "k3",
        replace(_KL, min_change=0.001, limit=0.1, creep=10),
        replace(_KL_SPIKE, min_change=0.01),
    ),
    _rule(
        "approxkl",
        "approxkl",
        "approxkl",
        replace(_KL, min_change=0.003, ramp_change=0.015, limit=0.2),
        replace(_KL_SPIKE, min_change=0.03),
    ),
    _rule(
        "clipfrac",
        "clipfrac",
        "clipfrac",
        Detector("share", min_change=0.05, min_ratio=2.5, windows=(1, 3), sigmas=6, limit=0.4),
    ),
    _rule(
        "effective_sample_size",
        "Effective sample size",
        "effective_sample_size",
        Detector("share", falling=True, min_change=0.15, limit=0.3),
    ),
    _rule(
        "entropy",
        "Entropy",
        "entropy",
        # The larger a rise is, the less it has to stand out.
        replace(_ENTROPY, min_change=0.3, sigmas=6),
        replace(_ENTROPY, min_change=1.5, sigmas=2.5),
    ),
    _rule("reward", "Reward", "reward", _REWARD),
    _rule(
        "truncation",
        "Truncated responses",
        "truncated_fraction",
        Detector("share", min_change=0.08, min_ratio=2, warm_up=20, early=7),
    ),
    _rule(
        "zero_advantage",
        "Rollouts that teach nothing",
        "zero_advantage_fraction",
        Detector("share", min_change=0.3, limit=0.9),
    ),
)
BUILT_IN = {rule.name: rule for rule in _RULES}
LIVENESS = ("silent", "missing_rank", "stalled")


def point(metric: str, step: int, stats: Mapping[str, Summary]) -> Point | None:
    summary = stats.get(metric)
    if summary is None or (mean := summary.mean) is None:
        return None
    units = _units(metric, summary, stats)
    counts_tokens = units is None and metric in _TOKEN_SHARES and _is_counted(summary)
    return Point(step, mean, units, summary.count if counts_tokens else None)


def _units(metric: str, summary: Summary, stats: Mapping[str, Summary]) -> float | None:
    """How many independent draws a share is of. None if that can't be told."""
    if metric == TOKENS:
        sequences = stats.get(SEQUENCES)
        if not sequences or not _is_counted(sequences):
            return None
        touched = sequences.mean or 0.0
        lost_of_each = min(1.0, (summary.mean or 0.0) / touched) if touched > 0 else 1.0
        return sequences.count / (_UNEVEN_LENGTHS * max(lost_of_each, 0.01))
    if metric in _CLUSTER_SIZES and _is_counted(summary):
        return max(1.0, summary.count / _CLUSTER_SIZES[metric])
    return None


def _is_counted(summary: Summary) -> bool:
    """False for bare numbers, where `count` counts the numbers and not what they are a share of."""
    return summary.count > summary.batches

"""The rejection criteria, and how each one's threshold relates to its histogram.

Every criterion gives a token, sequence or group a score of at least 0, and a threshold is a limit
on that score. For a ratio it is the size of the log, so the limit stands for the band
`[1/upper, upper]`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Quantity = Literal["log_ratio", "unclamped_log_ratio", "k2", "k3", "kl"]
Reduction = Literal["sum", "mean", "max", "min", "max_abs"]
Bound = Literal["band", "upper", "lower"]

SUPPORTED: dict[Quantity, dict[Reduction | None, tuple[Bound, ...]]] = {
    "log_ratio": {
        None: ("band", "upper"),
        "sum": ("band", "upper"),
        "mean": ("band", "upper"),
        "max_abs": ("upper",),
    },
    "unclamped_log_ratio": {"max_abs": ("upper",), "min": ("lower",)},
    "k2": dict.fromkeys((None, "sum", "mean", "max"), ("upper",)),
    "k3": dict.fromkeys((None, "sum", "mean", "max"), ("upper",)),
    "kl": dict.fromkeys(("sum", "mean", "max"), ("upper",)),
}
"""What `correct` can compute: each quantity's reductions, and the bounds that each can take."""


@dataclass(frozen=True)
class Criterion:
    """A way to reject. `correct` acts on these four fields alone.

    Attributes:
        unit: What it keeps or rejects as a whole.
        quantity: What it reads of each token. `log_ratio` is `x = logp - rollout_logp`, clamped,
            `k2` is `x²/2`, `k3` is `e^x - 1 - x`, and `kl` is the caller's `token_kl`.
        reduce: How the tokens of a sequence or group become one value. None for the unit `token`.
        bound: `band` keeps `lower ≤ e^value ≤ upper`, `upper` keeps `abs(value) ≤ upper`, and
            `lower` keeps `e^value ≥ lower`.
    """

    unit: Literal["token", "sequence", "group"]
    quantity: Quantity
    reduce: Reduction | None = None
    bound: Bound = "upper"

    def __post_init__(self) -> None:
        """Refuse what `correct` can't compute, which might otherwise silently reject nothing."""
        _check(self, "unit", ("token", "sequence", "group"))
        _check(self, "quantity", SUPPORTED)
        if (self.unit == "token") != (self.reduce is None):
            raise ValueError(f"{self}: a sequence or group needs `reduce`, and a token takes none.")
        _check(self, "reduce", SUPPORTED[self.quantity])
        _check(self, "bound", SUPPORTED[self.quantity][self.reduce])

    def score(self, threshold: float) -> float:
        """The highest score that a threshold keeps."""
        if self.bound == "upper":
            return threshold
        return math.log(threshold) if self.bound == "band" else -math.log(threshold)

    def threshold(self, score: float) -> float:
        """The inverse of `score`."""
        if self.bound == "upper":
            return score
        return math.exp(min(score, 700.0) if self.bound == "band" else -score)


def _check(criterion: Criterion, field: str, choices: Collection[str | None]) -> None:
    if getattr(criterion, field) not in choices:
        raise ValueError(
            f"{criterion} is not supported. Here `{field}` must be one of {list(choices)}. For "
            "more, extend rlvitals.tensors.engine.metrics.correction, and then SUPPORTED."
        )


# A new criterion needs only an entry here.
CRITERIA = {
    "token_ratio": Criterion("token", "log_ratio", None, "band"),
    "seq_ratio": Criterion("sequence", "log_ratio", "sum", "band"),
    "geo_ratio": Criterion("sequence", "log_ratio", "mean", "band"),
    "token_k2": Criterion("token", "k2"),
    "token_k3": Criterion("token", "k3"),
    "seq_sum_k2": Criterion("sequence", "k2", "sum"),
    "seq_sum_k3": Criterion("sequence", "k3", "sum"),
    "seq_mean_k2": Criterion("sequence", "k2", "mean"),
    "seq_mean_k3": Criterion("sequence", "k3", "mean"),
    "seq_max_k2": Criterion("sequence", "k2", "max"),
    "seq_max_k3": Criterion("sequence", "k3", "max"),
    "group_mean_k2": Criterion("group", "k2", "mean"),
    "group_mean_k3": Criterion("group", "k3", "mean"),
    "seq_abs_k1": Criterion("sequence", "log_ratio", "mean"),
    "group_abs_k1": Criterion("group", "log_ratio", "mean"),
    "veto": Criterion("sequence", "unclamped_log_ratio", "max_abs"),
    "veto_low": Criterion("sequence", "unclamped_log_ratio", "min", "lower"),
    "seq_max_kl": Criterion("sequence", "kl", "max"),
    "seq_mean_kl": Criterion("sequence", "kl", "mean"),
}

"""The rejection criteria, and how each one's threshold relates to its histogram.

Every criterion gives a token, sequence or group a score of at least 0, and a threshold is a limit
on that score. For a ratio it is the size of the log, so the limit stands for the band
`[1/upper, upper]`.
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Criterion:
    """A way to reject.

    Attributes:
        unit: What it keeps or rejects as a whole.
        plane: The per-token quantity that it reads. `x` is the log-ratio, clamped, and `unclamped`
            the same before the clamp. `kl` is the caller's `token_kl`.
        reduce: How a unit's tokens become one value. `extreme` is the largest in size.
        bound: `band` keeps `lower ≤ e^value ≤ upper`, `upper` keeps `abs(value) ≤ upper`, and
            `lower` keeps `e^value ≥ lower`.
    """

    unit: Literal["token", "sequence", "group"]
    plane: Literal["x", "unclamped", "k2", "k3", "kl"]
    reduce: Literal["sum", "mean", "max", "min", "extreme"] | None = None
    bound: Literal["band", "upper", "lower"] = "upper"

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


CRITERIA = {
    "token_ratio": Criterion("token", "x", None, "band"),
    "seq_ratio": Criterion("sequence", "x", "sum", "band"),
    "geo_ratio": Criterion("sequence", "x", "mean", "band"),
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
    "seq_abs_k1": Criterion("sequence", "x", "mean"),
    "group_abs_k1": Criterion("group", "x", "mean"),
    "veto": Criterion("sequence", "unclamped", "extreme"),
    "veto_low": Criterion("sequence", "unclamped", "min", "lower"),
    "seq_max_kl": Criterion("sequence", "kl", "max"),
    "seq_mean_kl": Criterion("sequence", "kl", "mean"),
}

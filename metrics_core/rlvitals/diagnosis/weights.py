"""A gap without structure: rounding if it is small, and a difference between the models if large.

In between, one batch can't tell. bfloat16 keeps 8 significant bits, so a logit's rounding grows
with its size, which log-probs don't show. And slight quantisation is itself only rounding.
"""

from dataclasses import dataclass

import numpy as np

from rlvitals.diagnosis import plots
from rlvitals.diagnosis.results import CauseFinding
from rlvitals.diagnosis.tokens import LogOddsGap, TokenTable

_USUAL_ROUNDING_K3 = 0.005  # With bfloat16 on both sides, most models stay under 0.003.
_COARSE_ROUNDING_K3 = 0.015  # Models with large logits come closer to this, prime-rl's limit.
_COARSE_ROUNDING_GAP = 0.3  # The same for the median gap in log-odds.
_SYNC_FIX = (
    "Check that every sampler gets each weight update, adapters included. Score a batch right "
    "after a sync: a gap that remains comes from quantisation, from expert routing, or from a "
    "float32 trainer whose small updates round away in a bfloat16 engine. In verl, see "
    "`quantization` and `enable_rollout_routing_replay` under `actor_rollout_ref.rollout`. If the "
    "gap is expected, correct for it with importance weights."
)


@dataclass(frozen=True)
class BulkK3:
    """k3 without its few largest tokens, one of which can outweigh all the others.

    Attributes:
        error: Its standard error.
        magnification: How much a low temperature may have enlarged the k3 of rounding.
    """

    value: float
    error: float
    magnification: float

    @classmethod
    def of(cls, tokens: TokenTable) -> "BulkK3":
        rank = max(len(tokens) - 2 - len(tokens) // 500, 0)
        k3 = np.minimum(tokens.k3, np.partition(tokens.k3, rank)[rank])
        # A low temperature magnifies the rounding of logits, and shows as confident tokens.
        doubt = -float(np.expm1(np.minimum(tokens.p, 0)).mean())
        magnification = float(np.clip(0.2 / max(doubt, 1e-6), 1, 2))
        return cls(float(k3.mean()), tokens.standard_error(k3), magnification)

    @property
    def limit(self) -> float:
        """The most that rounding explains."""
        return _COARSE_ROUNDING_K3 * self.magnification

    @property
    def is_large(self) -> bool:
        return self.value > self.limit and self.value - 2 * self.error > 2 / 3 * self.limit

    @property
    def is_small(self) -> bool:
        return self.value <= _USUAL_ROUNDING_K3 * self.magnification


def remains(gap: LogOddsGap) -> bool:
    """Whether more is left than rounding and the repairs so far explain."""
    return gap.median > _COARSE_ROUNDING_GAP + gap.slack


def different_models(tokens: TokenTable, gap: LogOddsGap, bulk: BulkK3) -> CauseFinding:
    if gap.slack:
        size = f"A median gap in log-odds of {gap.median:.2g} is left after that repair"
    else:
        size = (
            f"k3 is {bulk.value:.2g} without its largest tokens, where rounding stays under about "
            f"{bulk.limit:.2g}. The median gap in log-odds is {gap.median:.2g}"
        )
    lags = tokens.lag[np.isfinite(tokens.lag)]
    stale = f" The sampler lags by {lags.mean():.2g} versions on average." if lags.any() else ""
    return CauseFinding(
        "weights",
        f"{size}, with the trainer higher on {np.mean(gap.d > 0):.0%} of tokens. No sampling "
        f"setting or misalignment stands out, so the two models seem to differ.{stale}",
        _SYNC_FIX,
        plots.whole_gap("A wide gap on both sides", gap),
    )


def staleness(fresh: TokenTable, stale: TokenTable) -> CauseFinding | None:
    """The part of the gap that only the tokens from older versions have."""
    engine, lagging = BulkK3.of(fresh), BulkK3.of(stale)
    excess = lagging.value - engine.value
    if lagging.is_small or excess < max(
        engine.value / 2, 3 * np.hypot(engine.error, lagging.error)
    ):
        return None
    return CauseFinding(
        "weights",
        f"The sampler's weights are stale: k3 is {engine.value:.2g} at lag 0, which is the "
        f"engine's own, and {lagging.value:.2g} on the {len(stale):,} tokens from older versions, "
        f"whose mean lag is {stale.lag.mean():.2g}.",
        "Sync the weights more often, lower the largest lag allowed, or take smaller steps. If the "
        "lag is deliberate, correct for it with importance weights.",
        plots.bars(
            "The gap follows the lag",
            "Lag",
            "k3",
            {"none": engine.value, "1 or more": lagging.value},
        ),
    )


def undecided(gap: LogOddsGap, bulk: BulkK3) -> CauseFinding:
    size = f"k3 is {bulk.value:.2g} ± {bulk.error:.2g} without its largest tokens"
    plot = plots.whole_gap("No cause fits", gap)
    if bulk.value > bulk.limit:
        evidence = f"{size}. That is more than rounding, but it rests on few responses."
        fix = "Read the responses with the largest k3, and pass more responses or several batches."
        return CauseFinding("unknown", evidence, fix, plot)
    return CauseFinding(
        "unknown",
        f"{size}, and the gap has no structure. That is more than most models' rounding. But "
        "bfloat16 on a model with large logits can explain it, and so can weights that differ "
        "slightly.",
        "Score a batch right after a weight sync, or pass `lag`: a gap from stale weights is gone "
        "at lag 0. If it remains, compute the output layer in float32 on both sides, which "
        "shrinks a gap from rounding. More responses may also show a cause.",
        plot,
    )


def rounding(gap: LogOddsGap, bulk: BulkK3) -> CauseFinding:
    return CauseFinding(
        "none",
        f"The gap has no structure, and is as small as rounding: k3 is {bulk.value:.2g} without "
        f"its largest tokens, and the median gap in log-odds is {gap.median:.2g}.",
        "Nothing to change.",
        plots.whole_gap("A small gap without structure", gap),
    )

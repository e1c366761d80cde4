"""How far the policy has drifted from the one that the batch was scored with."""

import math
from collections.abc import Sequence
from numbers import Real

from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import Offsets, Tokens, unpack
from rlvitals.tensors.engine.measurements import run_kernel
from rlvitals.tensors.engine.metrics.policy import ENTROPY, REFERENCE, ClipBounds, measure_drift


def policy_stats(
    logp: Tokens,
    old_logp: Tokens,
    mask: Tokens,
    *,
    advantages: Tokens | float | None = None,
    clip: float | Sequence[float] = 0.2,
    level: str = "token",
    dual_clip: float | None = None,
    entropy: Tokens | None = None,
    ref_logp: Tokens | None = None,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Measure policy drift, from `d = logp - old_logp` and the ratio `r = e^d`.

    Args:
        logp: The current policy's log-probs of the sampled tokens: padded `[sequences, tokens]`,
            packed 1-D, a list of 1-D tensors, or jagged.
        old_logp: Those of the policy that the batch was scored with, in the same layout.
        mask: Non-zero where a token counts.
        advantages: Per token or per sequence. Adds `clipfrac`, `clipfrac_high` and `clipfrac_low`.
        clip: PPO's band is `[1 - low, 1 + high]`. Give `(low, high)`, or one number for both.
        level: What the loss clips: each `token`'s ratio or, as in GSPO, that of its `sequence`,
            `e^mean(d)`. It changes only the clip fractions and `ratio_outside_fraction`.
        dual_clip: The cap on the ratio where the advantage is negative. Adds `clipfrac_dual`, the
            share of tokens with `A < 0` and `r > dual_clip`.
        entropy: Per token. Adds `entropy`.
        ref_logp: The reference policy's log-probs. Adds `ref_k3`.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.

    Returns:
        Three estimates of KL(old ‖ current) over the counted tokens, which are 0 before the first
        update: `approxkl = d²/2`, `policy_k1 = -d` and `policy_k3 = e^d - 1 - d`. Also `ratio`,
        and `ratio_outside_fraction`, the share of tokens outside the band. A token is clipped if
        `A > 0` and `r > 1 + high`, or `A < 0` and `r < 1 - low`. `ref_k3` estimates
        KL(current ‖ reference).
    """
    bounds = clip_bounds(clip, level, dual_clip, advantages is not None)
    first = unpack("logp", logp)
    grid = Grid(first, unpack("mask", mask), cu_seqlens)
    new, old = grid.per_token(first), grid.per_token(unpack("old_logp", old_logp))
    given = None if advantages is None else unpack("advantages", advantages)
    measured = [measure_drift(grid, new, old, given, bounds, level)]
    if entropy is not None:
        measured.append(run_kernel(ENTROPY, grid, [grid.per_token(unpack("entropy", entropy))]))
    if ref_logp is not None:
        reference = grid.per_token(unpack("ref_logp", ref_logp))
        measured.append(run_kernel(REFERENCE, grid, (reference, new)))
    return Stats(*measured)


def clip_bounds(
    clip: float | Sequence[float], level: str, dual_clip: float | None, has_advantages: bool
) -> ClipBounds:
    """Check those arguments of `policy_stats`."""
    if level not in ("token", "sequence"):
        raise ValueError(f'level is {level!r:.80}. Give "token", or "sequence" as in GSPO.')
    return ClipBounds(*_log_band(clip), _log_dual_clip(dual_clip, has_advantages))


def _log_band(clip: float | Sequence[float]) -> tuple[float, float]:
    """The clip band as bounds on `d`, which is known more precisely than `r`."""
    pair = clip if isinstance(clip, Sequence) else (clip, clip)
    if len(pair) != 2 or not all(isinstance(e, (float, Real)) and e >= 0 for e in pair):
        raise ValueError(
            f"clip is {clip!r}. Give the band's distance from 1 as a number that is not "
            "negative, such as 0.2, or as (low, high), such as (0.2, 0.28)."
        )
    low, high = pair
    return math.log1p(-low) if low < 1 else -math.inf, math.log1p(high)


def _log_dual_clip(dual_clip: float | None, has_advantages: bool) -> float | None:
    if dual_clip is None:
        return None
    if not (isinstance(dual_clip, (float, Real)) and dual_clip > 1):
        raise ValueError(
            f"dual_clip is {dual_clip!r:.80}. Give the highest ratio for a negative advantage, "
            "as a number above 1, such as 3."
        )
    if not has_advantages:
        raise ValueError("dual_clip binds only where the advantage is negative. Pass advantages=.")
    return math.log(dual_clip)

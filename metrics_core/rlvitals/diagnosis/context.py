"""Gaps that depend on the place in the response: the two sides saw different contexts."""

import numpy as np

from rlvitals.diagnosis import plots
from rlvitals.diagnosis.results import CauseFinding
from rlvitals.diagnosis.tokens import Array, LogOddsGap

_OPENING = 6
_LEAST_TOKENS = 20
_FLOOR = 0.02  # Gaps in log-odds below this are all alike: nothing.
_PROMPT_FIX = (
    "Compare the token ids that the sampler and the trainer were given for one response. Look for "
    "another chat template or system prompt, a doubled start token, truncation, and template "
    "arguments on one side only (`chat_template_kwargs` in TRL, `data.apply_chat_template_kwargs` "
    "in verl)."
)


def _contrast(gap: LogOddsGap, part: Array) -> tuple[float, float, float]:
    """The mean gap in `part` and outside it, and their difference in standard errors."""
    size = np.minimum(gap.size, np.quantile(gap.size[:: len(part) // 50_000 + 1], 0.99))
    inside, outside = float(size[part].mean()), float(size[~part].mean())
    share = float(part.mean())
    terms = np.where(part, (size - inside) / share, (outside - size) / (1 - share))
    return inside, outside, (inside - outside) / gap.tokens.standard_error(terms)


def _best_split(levels: Array, key: Array) -> tuple[int, float]:
    """The value of `key` from which `levels` is higher, and the variance that this explains."""
    before = np.bincount(key).cumsum()[:-1]
    totals = np.bincount(key, levels - levels.mean()).cumsum()[:-1]
    after = len(key) - before
    allowed = (np.minimum(before, after) >= _LEAST_TOKENS) & (totals < 0)
    if not allowed.any():
        return 0, 0.0
    explained = np.where(allowed, totals**2 / (before * after).clip(1), 0)
    return int(explained.argmax()) + 1, float(explained.max())


def late_onset(gap: LogOddsGap) -> tuple[CauseFinding, Array] | None:
    """A gap that starts at some position or turn. Also returns which tokens come before it."""
    tokens, levels = gap.tokens, np.log(gap.size + _FLOOR + gap.slack)
    position, by_position = _best_split(levels, tokens.position)
    turn, by_turn = _best_split(levels, tokens.turn)
    at_turn = by_turn > 0 and by_turn >= 0.85 * by_position
    if not at_turn and position < 4:
        return None
    late = tokens.turn >= turn if at_turn else tokens.position >= position
    after, before, score = _contrast(gap, late)
    if score < 4 or after < max(0.2, (2.5 if at_turn else 4) * (before + gap.slack)):
        return None
    if not at_turn:
        # If only the long responses differ, then they differ from their start too.
        longer = tokens.spread(tokens.sums(late) > 0) & ~late
        if not longer.any() or gap.size[longer].mean() > after / 3:
            return None
    sizes = f"The mean gap in log-odds is {before:.2g} before it and {after:.2g} from there on"
    reach = f"over the {tokens.sequences_with(late):,} responses that get that far"
    if at_turn:
        means = np.bincount(tokens.turn, gap.size) / np.bincount(tokens.turn).clip(1)
        by_number = {str(number): float(mean) for number, mean in enumerate(means[:50], 1) if mean}
        finding = CauseFinding(
            "prompt",
            f"The gap starts with the model's turn {turn + 1}. {sizes}, {reach}.",
            f"The two sides saw different text between the turns. {_PROMPT_FIX} Templates may "
            "also drop the reasoning of earlier turns.",
            plots.bars("The gap starts at a turn", "Turn", "Mean absolute gap", by_number),
        )
    else:
        finding = CauseFinding(
            "position",
            f"The gap starts near token {position:,} of the response. {sizes}, {reach}.",
            "Add the prompt's length to that position, and compare the sum with the sliding "
            "window, the longest context and the RoPE scaling of each side. Also check the "
            "trainer's position ids where sequences are packed or split.",
            plots.by_position("The gap starts at one position", gap),
            estimate=float(position),
        )
    return finding, ~late


def fades_steeply(gap: LogOddsGap) -> bool:
    """Whether an early gap points to the prompt more than to the weights."""
    first, later, score = _contrast(gap, gap.tokens.position < _OPENING)
    return score >= 3 and first >= 2 * later


def early_gap(gap: LogOddsGap, is_large: bool) -> CauseFinding | None:
    """A gap that is largest on the first tokens. `is_large`: it exceeds rounding overall."""
    opening = gap.tokens.position < _OPENING
    if min(opening.sum(), (~opening).sum()) < _LEAST_TOKENS:
        return None
    first, later, score = _contrast(gap, opening)
    if is_large:  # Something is wrong, and even a slight fade leaves the prompt a suspect.
        stands_out = score >= 1 and first >= 1.3 * later
    else:  # In long responses, the first tokens hardly move the total.
        stands_out = score >= 4 and first >= max(0.25, 2.5 * (later + gap.slack))
    if not stands_out:
        return None
    return CauseFinding(
        "prompt",
        f"The mean gap in log-odds is {first:.2g} on the first {_OPENING} tokens, and fades to "
        f"{later:.2g}. Different prompts do that, but so can stale weights.",
        f"{_PROMPT_FIX} To tell this from stale weights, score one batch right after a weight "
        "sync: a gap from the prompt remains.",
        plots.by_position("The gap is largest at the start", gap),
    )

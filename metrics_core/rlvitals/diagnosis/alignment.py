"""The right log-probs in the wrong place: shifted, in another row, or after retokenisation."""

import numpy as np

from rlvitals.diagnosis import plots
from rlvitals.diagnosis.results import CauseFinding
from rlvitals.diagnosis.tokens import Array, TokenTable
from rlvitals.diagnosis.values import Repair, count_responses, removes

_CAP = 2.0  # The most that one token adds to a cost, so that no single token decides.
_CONVINCING = 8.0  # The cost that a repair must remove: four capped tokens.
_SHIFTS = (1, -1, 2, -2)
_DRIFTS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6)
_OPENING = 6  # The tokens that show whether a response is wrong from its start.
_COMPARED = 48  # The tokens by which rows are matched.
_MOST_SEARCHED = 64  # The responses for which another row, or a drift, is looked for.
_ORDER_FIX = (
    "Keep the sampler's log-probs in the same record as their tokens through every sort, shuffle, "
    "length balancing and gather across ranks. Check that both sides expand prompts into groups "
    "alike (`repeat` against `repeat_interleave`), and that replies are not kept in the order in "
    "which they finished."
)


def _cost(p: Array, q: Array) -> Array:
    """The capped gap of each token, and 0 where it is unknown."""
    return np.asarray(np.fmax(np.minimum(np.abs(p - q), _CAP), 0))


def _far_off(tokens: TokenTable) -> Array:
    """For each sequence, whether it has as many large gaps as a misalignment would make."""
    large, rare = tokens.sums(np.abs(tokens.x) > 0.5), tokens.sums(tokens.p < -0.5)
    return np.asarray((large >= 2) & (large >= rare / 2))


def _moved(tokens: TokenTable, offset: int) -> Array:
    """The sampler's log-probs from `offset` tokens later, and NaN beyond the turn."""
    same_turn = np.roll(tokens.turn_position, -offset) == tokens.turn_position + offset
    return np.where(same_turn, np.roll(tokens.q, -offset), np.nan)


def shift(tokens: TokenTable) -> Repair | None:
    far_off = _far_off(tokens)
    if not far_off.any():
        return None
    suspects = tokens.where(tokens.spread(far_off))
    cost = _cost(suspects.p, suspects.q)
    offset = min(_SHIFTS, key=lambda each: _cost(suspects.p, _moved(suspects, each)).sum())
    moved = _moved(tokens, offset)
    before = np.where(np.isnan(moved), 0, _cost(tokens.p, tokens.q))
    after = _cost(tokens.p, moved)
    old, new = tokens.sums(before), tokens.sums(after)
    mended = far_off & (new < 0.6 * old)
    opening = tokens.spread(mended) & (tokens.position < _OPENING)
    if (
        (old - new)[mended].sum() < _CONVINCING
        or tokens.sums(_cost(tokens.p, tokens.q))[mended].sum() < cost.sum() / 2
        or after[opening].sum() > 0.7 * before[opening].sum()
    ):
        return None
    chosen = tokens.spread(new < old)
    # A response too short to realign may hold only the value that the shift padded in.
    too_short = tokens.spread(tokens.sums(np.isfinite(moved)) == 0)
    repaired = tokens.with_q(np.where(chosen | too_short, moved, tokens.q))
    distance = f"{abs(offset)} token{'s' * (abs(offset) > 1)}"
    finding = CauseFinding(
        "shift",
        f"The sampler's log-probs stand {distance} {'later' if offset > 0 else 'earlier'} than the "
        f"trainer's in {count_responses(tokens, chosen)}. Moving them back "
        f"{removes(tokens, repaired)}.",
        "Make both arrays hold the log-prob of token t at index t. The logits at position t "
        "predict token t + 1, so look for a `[:, :-1]` or `[:, 1:]` that is missing or applied "
        "twice, and for a prompt length that is off by a start token.",
        plots.one_response("The same curve, shifted", tokens, tokens.starts[(old - new).argmax()]),
        estimate=float(offset),
    )
    return finding, repaired


def swapped_rows(tokens: TokenTable) -> Repair | None:
    """Responses whose trainer's log-probs match the sampler's of another row."""
    far_off = np.flatnonzero(_far_off(tokens))
    if len(far_off) < 2:
        return None
    columns = np.arange(_COMPARED)
    inside = columns < tokens.lengths[far_off, None]
    index = np.where(inside, tokens.starts[far_off, None] + columns, 0)
    p, q = (np.where(inside, each[index], np.nan) for each in (tokens.p, tokens.q))
    searched = min(len(far_off), _MOST_SEARCHED)
    mended, matched = np.where(tokens.spread(_far_off(tokens)), np.nan, tokens.q), []
    for row in range(searched):
        shared = np.isfinite(p[row] - q).sum(axis=1)
        costs = np.where(shared >= 8, _cost(p[row], q).sum(axis=1) / shared.clip(1), np.inf)
        best = int(costs.argmin())
        # Among many rows one is close by chance, so it must also stand out from the others.
        others = np.sort(costs)[min(len(costs) - 1, max(2, len(costs) // 50))]
        own = _cost(p[row], q[row])[np.isfinite(q[best])].sum() / max(shared[best], 1)
        if costs[best] < min(own, others) / 3 and own * shared[best] > _CONVINCING / 2:
            length = tokens.lengths[far_off[[row, best]]].min()
            mended[tokens.span(far_off[row])][:length] = tokens.q[tokens.span(far_off[best])][
                :length
            ]
            matched.append(far_off[row])
    if len(matched) < max(2, searched / 3):
        return None
    repaired = tokens.with_q(mended)
    finding = CauseFinding(
        "order",
        f"In {len(far_off):,} of {len(tokens.starts):,} responses the two sides disagree "
        f"throughout. For {len(matched)} of the {searched} searched, the sampler's log-probs of "
        f"another row match. Pairing those rows {removes(tokens, repaired)}.",
        _ORDER_FIX,
        plots.against_trainer(
            "Another row matches", tokens.p, {"As given": tokens.q, "From the other row": mended}
        ),
    )
    return finding, repaired


def unrelated_rows(tokens: TokenTable) -> Repair | None:
    """Rows in another order, when the matching rows are absent, as they are from a sample."""
    far_off = tokens.spread(_far_off(tokens))
    varies = tokens.q != np.roll(tokens.q, 1)  # Padding and fillers say nothing of the order.
    suspects = tokens.where(far_off & varies & np.isfinite(tokens.x))
    if len(suspects) < 60 or len(suspects.starts) < 2:
        return None
    p, q = suspects.p.clip(-2 * _CAP), suspects.q.clip(-2 * _CAP)
    correlation = float(np.mean((p - p.mean()) * (q - q.mean())) / max(p.std() * q.std(), 1e-12))
    # A sampler prefers its own tokens, however wrong its model. Another row has no such bias.
    higher, lower = float(np.mean(suspects.x > 1)), float(np.mean(suspects.x < -1))
    cost = _cost(p, q)
    opening = cost[suspects.position < _OPENING]
    if (
        correlation > 0.3
        or min(higher, lower) <= max(higher, lower) / 2
        or opening.sum() <= len(opening) * cost.mean() / 3
    ):
        return None
    finding = CauseFinding(
        "order",
        f"In {count_responses(tokens, far_off)} the two sides are unrelated from the start "
        f"(correlation {correlation:.2f}), and no shift mends that. The trainer is over 1 nat "
        f"higher on {higher:.0%} of their tokens and lower on {lower:.0%}, so the sampler's values "
        "seem to belong to other responses. Those are not among the rows given.",
        _ORDER_FIX,
        plots.against_trainer("The two sides are unrelated", suspects.p, {"Tokens": suspects.q}),
    )
    return finding, tokens.with_q(np.where(far_off, np.nan, tokens.q))


def retokenised(tokens: TokenTable) -> Repair | None:
    """Responses with a stretch that matches at an offset, though their start matches at none."""
    cost = _cost(tokens.p, tokens.q)
    large = tokens.sums(cost > 0.5)
    ranked = np.argsort(-large / np.sqrt(tokens.lengths))[:_MOST_SEARCHED]
    found = {}
    for row in ranked[large[ranked] >= 4]:
        span = tokens.span(row)
        if (onset := _drift_onset(tokens.p[span], tokens.q[span], cost[span])) is not None:
            found[row] = span.start + onset
    if not found:
        return None
    # A response with as many large gaps may have drifted further than was searched.
    rate = large / tokens.lengths
    dropped = tokens.spread(rate >= min(rate[row] for row in found) / 3)
    repaired = tokens.with_q(np.where(dropped, np.nan, tokens.q))
    example = next(iter(found.values()))
    finding = CauseFinding(
        "retokenised",
        f"In at least {len(found)} of {len(tokens.starts):,} responses the two sides part, and "
        f"then match again a few tokens apart: in one, from token {tokens.position[example]:,}. "
        f"Leaving out such responses {removes(tokens, repaired)}.",
        "Train on the token ids that the sampler returned. Don't decode them and encode the text "
        "again, and don't rebuild earlier turns with the chat template, which may strip "
        "whitespace or reasoning.",
        plots.one_response("Aligned at first, and shifted later", tokens, example),
    )
    return finding, repaired


def _drift_onset(p: Array, q: Array, cost: Array) -> int | None:
    """The start of the stretch that an offset mends best, if it is too good to be chance."""
    reach = max(_DRIFTS)
    padded = np.pad(q, reach, constant_values=np.nan)
    moved = np.stack([padded[reach + offset :][: len(q)] for offset in _DRIFTS])
    gain = np.where(np.isnan(moved), -0.05, cost - 3 * _cost(p, moved) - 0.02)
    totals = np.pad(gain.cumsum(axis=1), ((0, 0), (1, 0)))
    rises = totals - np.minimum.accumulate(totals, axis=1)
    row, end = np.unravel_index(rises.argmax(), rises.shape)
    begin = int(totals[row, : end + 1].argmin())
    # Chance finds better stretches where there is more to search.
    needed = _CONVINCING * 0.75 + np.log1p(cost.sum())
    return begin if rises[row, end] >= needed else None

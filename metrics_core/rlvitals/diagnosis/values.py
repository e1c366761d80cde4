"""Values that are not the log-probs of sampled tokens: copies, other quantities, and fillers."""

from dataclasses import replace

import numpy as np

from rlvitals.diagnosis import plots
from rlvitals.diagnosis.results import CauseFinding
from rlvitals.diagnosis.tokens import Array, TokenTable

Repair = tuple[CauseFinding, TokenTable]
"""A finding, and the tokens with that fault mended. What can't be mended becomes NaN."""

_POSITIVE = 0.01  # Rounding can lift a log-prob a little above zero.
_SURPRISING = 2.0  # A gap in nats that truncated sampling seldom makes.


def identical(tokens: TokenTable) -> Repair | None:
    known = np.isfinite(tokens.x)
    if tokens.x[known].any() or np.count_nonzero(tokens.p[known]) < 8:
        return None
    finding = CauseFinding(
        "identical",
        f"The two log-probs are exactly equal on all {known.sum():,} tokens, so no mismatch is "
        "being measured. Two engines normally differ by rounding at least.",
        "Pass the log-probs that the sampler returned as `rollout_logp`, and the trainer's own as "
        "`logp`. In verl, set `actor_rollout_ref.rollout.calculate_log_probs=True`, and note "
        "that `algorithm.rollout_correction.bypass_mode` makes the old log-probs the sampler's. "
        "If the two are equal by design, as with bitwise identical kernels, pass "
        "`rollout_logp=None`.",
        plots.against_trainer("The two sides are the same numbers", tokens.p, {"Tokens": tokens.q}),
    )
    return finding, tokens.with_q(np.full_like(tokens.q, np.nan))


def not_logprobs(tokens: TokenTable) -> Repair | None:
    """Positive values on either side, which a logarithm or a sign may mend."""
    sides = {"trainer's": tokens.p, "sampler's": tokens.q}
    wrong = {name: _in_positive_sequences(tokens, values) for name, values in sides.items()}
    names = [name for name in sides if np.count_nonzero(sides[name][wrong[name]] > _POSITIVE) >= 4]
    if not names:
        return None
    said, mended = [], dict(sides)
    for name in names:
        given = sides[name][wrong[name]]
        other = next(each for key, each in sides.items() if key != name)[wrong[name]]
        kind, values = _mend(given, other)
        mended[name] = sides[name].copy()
        mended[name][wrong[name]] = values
        said.append(
            f"The {name} values are positive in {count_responses(tokens, wrong[name])}, up to "
            f"{np.nanmax(given):.3g}, and a log-prob never is. They look like {kind}."
        )
    repaired = replace(tokens, p=mended["trainer's"], q=mended["sampler's"])
    if np.isfinite(repaired.x[wrong[names[0]]]).any() and len(names) == 1:
        said.append(f"Converting them {removes(tokens, repaired)}.")
    finding = CauseFinding(
        "not_logprobs",
        " ".join(said),
        "Pass natural logarithms of probabilities: take `log` of probabilities, negate a "
        "cross-entropy loss, and apply `log_softmax` to logits. vLLM returns logits when "
        "`logprobs_mode` is `raw_logits` or `processed_logits`.",
        plots.against_trainer("Log-probs can't be positive", tokens.p, {"As given": tokens.q}),
    )
    return finding, repaired


def _in_positive_sequences(tokens: TokenTable, values: Array) -> Array:
    return tokens.spread(tokens.sums(values > _POSITIVE) > tokens.sums(values < -_POSITIVE))


def _mend(given: Array, other: Array) -> tuple[str, Array]:
    if np.nanmax(given) <= 1 + _POSITIVE and np.nanmin(given) >= 0:
        logs = np.log(np.where(given > 0, given, np.nan))
        if not np.nansum(np.abs(-given - other)) < np.nansum(np.abs(logs - other)):
            return "probabilities", logs
    # Most sampled tokens are likely, so some negated log-probs are close to zero. Logits are not.
    if np.nanmin(given) >= -_POSITIVE and np.nanquantile(given, 0.05) < 1:
        return "negated log-probs", -given
    return "logits or other scores", np.full_like(given, np.nan)


def made_up(tokens: TokenTable) -> Repair | None:
    """One constant in place of the sampler's log-prob, in runs or on the last token of a turn."""
    size, q = np.abs(tokens.x), tokens.q
    suspicious = (size > _SURPRISING) | ((size > 0.5) & (q == np.round(q)) & (q != 0))
    values, counts = np.unique(q[suspicious], return_counts=True)
    if not len(counts) or counts.max() < 2:
        return None
    value = float(values[counts.argmax()]) + 0.0  # Adding zero turns -0 into 0.
    equal = q == value
    hits = equal & suspicious
    if value == 0 and equal.mean() > 0.95 and np.nanmean(size) < 1:
        return None  # Greedy decoding, which is the limit of truncated sampling.
    clear = equal & (size > 0.5)
    in_run = hits & (
        (np.roll(clear, 1) & (tokens.turn_position > 0)) | (np.roll(clear, -1) & ~tokens.ends_turn)
    )
    last = hits & tokens.ends_turn & ~in_run
    # bfloat16 has few values, so some others are equal by chance when the gap is large.
    is_constant = value == round(value) or hits.sum() >= max(8, suspicious.sum() / 2)
    if is_constant and in_run.sum() >= max(4, hits.sum() / 3):
        repaired = tokens.with_q(np.where(equal, np.nan, q))
        if value == 0:  # A sampler can really be certain, so keep what the trainer agrees with.
            repaired = tokens.with_q(np.where(equal & (size > 1e-3), np.nan, q))
        return _filler(tokens, repaired, value, in_run), repaired
    if is_constant and last.sum() >= max(2, hits.sum() / 2, tokens.ends_turn.sum() / 200):
        repaired = tokens.with_q(np.where(equal & tokens.ends_turn, np.nan, q))
        return _last_token(tokens, repaired, value, last), repaired
    return None


def _filler(tokens: TokenTable, repaired: TokenTable, value: float, hits: Array) -> CauseFinding:
    dropped = np.isfinite(tokens.x) & np.isnan(repaired.x)
    return CauseFinding(
        "filler",
        f"The sampler's log-prob is exactly {value:g} on runs of tokens in "
        f"{count_responses(tokens, hits)}, where the trainer's averages "
        f"{tokens.p[dropped].mean():.3g}. Leaving out those {dropped.sum():,} tokens "
        f"{removes(tokens, repaired)}.",
        "The mask counts tokens that the sampler gave no log-prob for, such as tool output, "
        "template text or padding. Set it to 0 there: `response_mask` in a verl agent loop, or "
        "`env_mask` from TRL's `rollout_func`. If they were sampled, make the engine return "
        "their log-probs.",
        plots.one_response("The sampler's log-prob is a constant", tokens, int(hits.argmax())),
    )


def _last_token(
    tokens: TokenTable, repaired: TokenTable, value: float, hits: Array
) -> CauseFinding:
    return CauseFinding(
        "last_token",
        f"The last token of {hits.sum():,} of {tokens.ends_turn.sum():,} turns has a sampler's "
        f"log-prob of exactly {value:g}, where the trainer's averages {tokens.p[hits].mean():.3g}. "
        f"Leaving out those tokens {removes(tokens, repaired)}.",
        "An end token was appended after sampling, with a made-up log-prob. Don't append one to a "
        "response that was cut off or hit a stop string, or else set the mask to 0 on it.",
        plots.one_response("Only the last token disagrees", tokens, int(hits.argmax())),
    )


def count_responses(tokens: TokenTable, chosen: Array) -> str:
    return f"{tokens.sequences_with(chosen):,} of {len(tokens.starts):,} responses"


def removes(before: TokenTable, after: TokenTable) -> str:
    """How much a repair helps, as the end of a sentence."""
    gaps = [np.abs(each.x[np.isfinite(each.x)]) for each in (before, after)]
    if not len(gaps[1]):
        return "leaves nothing to compare"
    old, new = (float(each.mean()) for each in gaps)
    return f"takes the mean absolute log-ratio from {old:.3g} to {new:.2g}"

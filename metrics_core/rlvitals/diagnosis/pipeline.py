"""The order of the checks. Each cause found is repaired, and the next check sees what is left."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rlvitals.diagnosis import alignment, context, parts, sampling, values, weights
from rlvitals.diagnosis.results import CauseFinding, Diagnosis
from rlvitals.diagnosis.tokens import LogOddsGap, TokenTable
from rlvitals.rollouts import Response, Rollouts

# Padding that was moved along with a row looks like a filler, so misalignments come first.
_BOOKKEEPING = (
    values.not_logprobs,
    values.identical,
    alignment.shift,
    alignment.swapped_rows,
    alignment.retokenised,
    alignment.unrelated_rows,
    values.made_up,
    values.made_up,  # Padding, tool output and end tokens may each have a constant of their own.
)
_LEAST_UNSURE_TOKENS = 50
_MOST_FITTED_TOKENS = 200_000  # More would not change a verdict that rests on effect sizes.
CONFINED = "This is confined to"
"""How the evidence begins of a fault that only some responses have."""

_NO_FAULT = ("none", "unknown")
_OUTLIER = 3.0  # A log-ratio that rounding does not make.


def diagnose(rollouts: Rollouts | Iterable[Rollouts | Response]) -> Diagnosis:
    """Name the causes of the gap between the trainer's and the sampler's log-probs.

    Args:
        rollouts: One batch, or a list of batches from one setup. Of the responses that a reporter
            sampled, only those that it chose at random are judged.

    Returns:
        The ranked findings, each with its evidence and fix. `str()` of it is a report.
    """
    given = _responses(rollouts)
    responses = [each for each in given if each.is_random and each.mask.any()]
    if not responses:
        reason = "None of the responses was chosen at random." if given else "No token is counted."
        return Diagnosis([_unknown(reason, "Pass a whole batch, with a mask that is not all 0.")])
    with np.errstate(all="ignore"):
        tokens = TokenTable.of(responses)
        findings = _findings(tokens, [each.labels for each in responses])
        k3 = tokens.k3[np.isfinite(tokens.x)]
        mean_k3 = float(k3.mean(dtype=np.float64)) if len(k3) else None
        notes = _notes(tokens, findings[0])
    return Diagnosis(findings, len(responses), len(tokens), mean_k3, notes)


def _responses(rollouts: object) -> list[Response]:
    responses: list[Response] = []
    for each in rollouts if isinstance(rollouts, Iterable) else [rollouts]:
        if not isinstance(each, Rollouts | Response):
            raise TypeError(
                f"diagnose takes a Rollouts or a list of them, but got {type(each).__name__}. "
                "Call it as diagnose(Rollouts(logp, rollout_logp, mask))."
            )
        responses += each.responses() if isinstance(each, Rollouts) else [each]
    return responses


def _findings(tokens: TokenTable, labels: Sequence[Mapping[str, str]]) -> list[CauseFinding]:
    """The whole batch's findings, unless some responses have a fault that the others lack."""
    whole = _judge(tokens)
    suspects = parts.suspects(tokens, labels)
    if suspects is None:
        return whole
    is_vague = whole[0].cause in (*_NO_FAULT, "weights", "prompt")
    if suspects.label is None and not is_vague and whole[0].cause != "temperature":
        return whole
    others = tokens.where(~suspects.chosen)
    if not _can_compare(others):
        return whole
    inside, outside = _judge(tokens.where(suspects.chosen)), _judge(others)
    elsewhere = {each.cause for each in outside}
    confined = [each for each in inside if each.cause not in (*_NO_FAULT, *elsewhere)]
    if suspects.label is None and whole[0].cause in _NO_FAULT:
        # Responses that were picked for their large gap prove nothing by its size.
        confined = [each for each in confined if each.cause not in ("weights", "prompt")]
    if not confined:
        return whole
    for finding in confined:
        finding.evidence = (
            f"{CONFINED} {suspects.describe()} "
            f"({values.count_responses(tokens, suspects.chosen)}), whose typical gap is "
            f"{suspects.ratio:.2g} times the others'. {finding.evidence}"
        )
        if suspects.label is not None and len(suspects.values) == 1:
            finding.where = {suspects.label: suspects.values[0]}
    found = confined + [each for each in outside if each.cause not in _NO_FAULT]
    return sorted(found, key=lambda each: each.cause in ("weights", "prompt"))


def _judge(tokens: TokenTable) -> list[CauseFinding]:
    found: dict[str, CauseFinding] = {}
    for check in _BOOKKEEPING:
        can_run = np.isfinite(tokens.x).any() or check is values.not_logprobs
        if can_run and (repair := check(tokens)):
            found.setdefault(repair[0].cause, repair[0])
            tokens = repair[1]
    paired = tokens.where(np.isfinite(tokens.x))
    if len(paired):
        rest = _judge_by_lag(paired)
    elif unreported := sampling.unreported_sampling(tokens, sampler_agrees=False):
        rest = [unreported]
    else:
        reason = "No token has a finite log-prob from both sides, so there is no gap to read."
        rest = [_unknown(reason, "Pass the sampler's log-probs as `rollout_logp`.")]
    if not found:
        return rest
    return [*found.values(), *(each for each in rest if each.cause not in _NO_FAULT)]


def _judge_by_lag(tokens: TokenTable) -> list[CauseFinding]:
    """Judge the engine at lag 0, if there is enough of that, and call the rest staleness."""
    is_stale = tokens.lag > 0
    if is_stale.sum() < _LEAST_UNSURE_TOKENS:
        return _judge_gap(tokens)
    fresh = tokens.where(~is_stale)
    if not _can_compare(fresh):
        return _judge_gap(tokens)
    found = _judge_gap(fresh)
    if stale := weights.staleness(fresh, tokens.where(is_stale)):
        return [*(each for each in found if each.cause not in _NO_FAULT), stale]
    if found[0].cause in _NO_FAULT:  # A slight fault may show only with all the tokens.
        pooled = _judge_gap(tokens)
        return found if pooled[0].cause == "unknown" else pooled
    return found


def _judge_gap(tokens: TokenTable) -> list[CauseFinding]:
    """The causes among tokens whose two log-probs are finite and belong together."""
    if len(tokens) > _MOST_FITTED_TOKENS:
        draws = np.random.default_rng(0).random(len(tokens), np.float32)
        tokens = tokens.where((draws < _MOST_FITTED_TOKENS / len(tokens)) | (tokens.position < 8))
    gap = LogOddsGap.of(tokens)
    if len(gap.d) < _LEAST_UNSURE_TOKENS or len(gap.tokens.starts) < 2:
        # Greedy decoding leaves no token that the sampler is unsure of.
        if len(tokens) >= _LEAST_UNSURE_TOKENS and (cut := sampling.truncated_sampling(tokens)):
            return [cut]
        reason = (
            "Too few tokens are uncertain enough to tell causes apart "
            f"(tokens: {len(gap.d):,}, responses: {len(gap.tokens.starts):,})."
        )
        return [_unknown(reason, "Pass more responses, or a list of several batches.")]

    truncated = sampling.truncated_sampling(tokens)
    if truncated and (banned := sampling.banned_repeats(tokens)):
        return [banned]
    found = []
    if penalised := sampling.penalty(gap):
        found.append(penalised[0])
        gap = penalised[1]
    elif onset := context.late_onset(gap):
        finding, before = onset
        limit = "turn" if finding.cause == "prompt" else "position"
        early = getattr(tokens, limit) <= getattr(gap.tokens, limit)[before].max()
        earlier = _judge_gap(tokens.where(early))
        # Responses with longer prompts reach a position sooner, which leaves some gap before it.
        implied = ("weights", "position") if finding.cause == "position" else ("prompt",)
        return [finding, *(e for e in earlier if e.cause not in (*_NO_FAULT, *implied))]
    if scaled := sampling.temperature(tokens, gap, is_truncated=truncated is not None):
        found.append(scaled[0])
        gap = scaled[1]
    if truncated:
        return [*found, truncated]  # The mass that was cut is unknown, so there is no repair.
    return found + _judge_remainder(tokens, gap)


def _judge_remainder(tokens: TokenTable, gap: LogOddsGap) -> list[CauseFinding]:
    bulk, is_repaired = weights.BulkK3.of(tokens), gap.slack > 0
    if is_repaired and (onset := context.late_onset(gap)):
        return [onset[0]]
    is_large = weights.remains(gap) if is_repaired else bulk.is_large
    early = context.early_gap(gap, is_large)
    if is_large:
        models = weights.different_models(tokens, gap, bulk)
        if not early:
            return [models]
        return [early, models] if context.fades_steeply(gap) else [models, early]
    if early:
        return [early]
    if is_repaired:
        return []
    if unreported := sampling.unreported_sampling(tokens, sampler_agrees=True):
        return [unreported]
    return [weights.rounding(gap, bulk) if bulk.is_small else weights.undecided(gap, bulk)]


def _can_compare(tokens: TokenTable) -> bool:
    """Whether there are enough tokens for the absence of a finding to mean something."""
    unsure = np.isfinite(tokens.x) & (np.minimum(tokens.p, tokens.q) < -0.02)
    return int(unsure.sum()) >= _LEAST_UNSURE_TOKENS and tokens.sequences_with(unsure) >= 2


def _unknown(evidence: str, fix: str) -> CauseFinding:
    return CauseFinding("unknown", evidence, fix)


def _notes(tokens: TokenTable, first: CauseFinding) -> list[str]:
    notes = []
    missing = np.count_nonzero(np.isnan(tokens.x))
    if 0 < missing < len(tokens):
        notes.append(f"Tokens left out for a NaN, infinite or missing log-prob: {missing:,}.")
    outliers = np.abs(tokens.x) > _OUTLIER
    if first.cause in _NO_FAULT and outliers.any():
        share = tokens.k3[outliers].sum() / np.nansum(tokens.k3)
        sure = np.count_nonzero(outliers & (tokens.q > -0.01))
        notes.append(
            f"Tokens with a log-ratio beyond ±{_OUTLIER:g}: {outliers.sum():,}, and the sampler "
            f"was sure of {sure:,}. They make {share:.0%} of k3. That is a tail, which rejection "
            "or a bound on the weights handles."
        )
    if first.cause in (*_NO_FAULT, "weights", "prompt", "position"):
        if np.isnan(tokens.entropy).all():
            notes.append("Without `entropy`, unreported sampling settings could not be checked.")
        if np.isnan(tokens.seen).all():
            notes.append("Without `tokens`, a repetition penalty could not be checked.")
    return notes

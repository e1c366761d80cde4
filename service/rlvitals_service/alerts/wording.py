"""An alert's message: what changed, where, and what to do about it."""

from collections.abc import Mapping

from rlvitals.catalog import LENGTH_LABEL
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detect import Detector, Finding
from rlvitals_service.alerts.diagnosis import Cause
from rlvitals_service.alerts.rules import TOKENS
from rlvitals_service.alerts.scales import Point
from rlvitals_service.store.series import BY_RANK

_MISMATCH_RULES = ("mask_rate", "zero_weight", "k3", "effective_sample_size")
_RISEN, _STEADY = 3.0, 1.3
_STARVED = 0.5  # From this mask rate, updates are noisy enough to raise approxkl by themselves.

_LOWER_THE_RATE = "The updates are too large: lower the learning rate, or take fewer per batch."
_CHECK_SAMPLERS = (
    "Check that the samplers use the trainer's temperature, top-p and precision, "
    "and get new weights."
)
_ADVICE = {
    "approxkl": _LOWER_THE_RATE,
    "clipfrac": _LOWER_THE_RATE,
    "invalid_rollouts": "Check the environment, its sandboxes and the judge.",
    "nonfinite": "Check for overflow in low precision, and for missing sampler log-probs.",
    "entropy": "The policy may be turning to noise: read some responses, and consider an earlier "
    "checkpoint with a lower learning rate.",
    "reward": "Check the reward function and its judge, then read some responses.",
    "truncation": "Read some responses for repetition, and check the stop tokens and length limit.",
    "zero_advantage": "Groups get equal rewards: check the reward function, and whether the tasks "
    "are too easy or too hard.",
}


def change(
    title: str, metric: str, point: Point, baseline: float | None, detector: Detector, how: Finding
) -> str:
    text = f"{title} {phrases.value(metric, point.value)} at step {point.step}"
    if how.shape == "level" and detector.limit is not None:
        side = "below" if detector.falling else "above"
        text += f", {side} the limit of {phrases.value(metric, detector.limit)}"
    if baseline is not None:
        gradual = f"{'down' if detector.falling else 'up'} gradually from"
        word = gradual if how.shape in ("ramp", "creep") else "usually"
        text += f", {word} {phrases.value(metric, baseline)}"
    return f"{text}."


def location(cause: Cause, noun: str) -> str:
    """Where the change is. `noun` names it: the rise, the fall, or just "it"."""
    through = f", through {cause.criterion}" if cause.criterion else ""
    if not cause.verdicts:
        if cause.compared:
            return f"{noun.capitalize()} is everywhere{through}: no rank or slice stands out."
        return f"{noun.capitalize()} comes{through[1:]}." if through else ""
    by, verdict = next(iter(cause.verdicts.items()))
    one = len(verdict.values) == 1 and by != LENGTH_LABEL
    text = f"{_subject(by, verdict.values)} account{'s' * one} for {verdict.share:.0%} of {noun}"
    text += through
    if cause.k3_ratio and cause.k3_ratio >= 2:
        times = f"{cause.k3_ratio:.0f}" if cause.k3_ratio >= 9.95 else f"{cause.k3_ratio:.2g}"
        text += f", and {'its' if one else 'their'} k3 is {times} times the others'"
    return f"{text}."


def advice(rule: str, cause: Cause, risen: Mapping[str, float]) -> str:
    """What to do. `risen` gives the factor by which k3 and approxkl are above their usual level."""
    by, verdict = next(iter(cause.verdicts.items()), (None, None))
    its = "its" if verdict and len(verdict.values) == 1 else "their"
    starved = cause.mask_rate >= _STARVED
    if rule not in _MISMATCH_RULES:
        if rule in ("approxkl", "clipfrac") and starved:
            rate = phrases.value(TOKENS, cause.mask_rate)
            return f"The mask rate is {rate}, so each update rests on few tokens: mend that first."
        if rule in ("entropy", "reward", "truncation") and risen.get("approxkl", 0) >= _RISEN:
            return _LOWER_THE_RATE
        return _ADVICE.get(rule, "")
    if by == BY_RANK or (by and "version" in by.lower()):
        return f"Check that {its} sampler gets new weights."
    if by and by != LENGTH_LABEL:
        return f"Check {its} chat template, tokenisation and sampling settings."
    if (factor := risen.get("approxkl", 0)) >= _RISEN:
        too = f"approxkl is {factor:.0f} times its usual level too"
        if starved:
            return f"{_CHECK_SAMPLERS} {too}: if that rose first, lower the learning rate."
        return f"{too}. {_LOWER_THE_RATE}"
    if rule != "k3" and risen.get("k3", _RISEN) < _STEADY:
        if by == LENGTH_LABEL:
            return "k3 has not risen: use a mean criterion, which does not grow with length."
        return "k3 has not risen: check for a changed threshold, or for longer responses."
    return _CHECK_SAMPLERS


def _subject(by: str, values: list[str]) -> str:
    if by == BY_RANK:
        return phrases.listing("Rank", sorted(values, key=int))
    if by == LENGTH_LABEL:
        return f"Responses of {' or '.join(values)} tokens"
    return phrases.listing("The slice", [f"{by}={value}" for value in values])

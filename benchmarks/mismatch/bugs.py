"""A trainer's bookkeeping bugs, applied to responses that were really sampled."""

import re
from functools import partial

import numpy as np

from benchmarks.mismatch.conversations import GROUP_SIZE, Response


def _encode_again(responses: list[Response], tokenizer, collapse: bool = False) -> None:
    """The trainer gets text and encodes it, but keeps the sampler's log-probs."""
    for response in responses:
        text = tokenizer.decode(response.tokens, clean_up_tokenization_spaces=False)
        if collapse:
            text = re.sub(r"\s{2,}", "\n", text)
        tokens = tokenizer.encode(text, add_special_tokens=False)
        length = min(len(tokens), len(response.tokens))
        response.tokens = tokens[:length]
        del response.rollout_logp[length:], response.mask[length:]


def _train_on_environment(responses: list[Response], tokenizer, filler: float) -> None:
    for response in responses:
        for index, sampled in enumerate(response.mask):
            if not sampled:
                response.mask[index], response.rollout_logp[index] = True, filler


def _train_on_padding(responses: list[Response], tokenizer) -> None:
    width = max(len(response.tokens) for response in responses)
    for response in responses:
        while len(response.tokens) < width:
            response.append(tokenizer.pad_token_id, -1.0)


def _append_end_token(responses: list[Response], tokenizer) -> None:
    for response in responses:
        if response.tokens[-1] != tokenizer.eos_token_id:
            response.append(tokenizer.eos_token_id, 0.0)


def _append_end_tokens(responses: list[Response], tokenizer) -> None:
    """The token with which the template closes each turn counts as sampled."""
    for response in responses:
        sampled = list(response.mask)
        for index in range(1, len(sampled)):
            if sampled[index - 1] and not sampled[index]:
                response.mask[index] = True
    _append_end_token(responses, tokenizer)


def _shuffled(logp: np.ndarray, rollout_logp: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(rollout_logp)


def _interleaved(logp: np.ndarray, rollout_logp: np.ndarray) -> np.ndarray:
    """One side repeats the list of prompts, and the other repeats each prompt."""
    return rollout_logp[np.arange(len(rollout_logp)).reshape(-1, GROUP_SIZE).T.ravel()]


# These change the responses in place, before the trainer scores them.
BEFORE_SCORING = {
    "encoded_again": _encode_again,
    "whitespace_collapsed": partial(_encode_again, collapse=True),
    "environment_zero": partial(_train_on_environment, filler=0.0),
    "environment_sentinel": partial(_train_on_environment, filler=-9999.0),
    "padding_in_mask": _train_on_padding,
    "end_token": _append_end_token,
    "end_token_in_turns": _append_end_tokens,
}

# These take both padded arrays, and return what the trainer passes as `rollout_logp`.
AFTER_SCORING = {
    "identical": lambda logp, rollout_logp: logp,
    "probabilities": lambda logp, rollout_logp: np.exp(rollout_logp),
    "negated": lambda logp, rollout_logp: -rollout_logp,
    "shift_left": lambda logp, rollout_logp: np.pad(rollout_logp[:, 1:], ((0, 0), (0, 1))),
    "shift_right": lambda logp, rollout_logp: np.pad(rollout_logp[:, :-1], ((0, 0), (1, 0))),
    "shuffled": _shuffled,
    "interleaved": _interleaved,
}

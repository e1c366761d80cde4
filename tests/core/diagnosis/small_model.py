"""A small language model in NumPy, which really samples under each fault.

Its logits depend on the last two tokens, and on a summary of the prompt whose weight fades.
"""

import numpy as np

VOCABULARY = 200
LENGTH = 64
_rng = np.random.default_rng(0)
_SHARPNESS = _rng.uniform(1.5, 6, (VOCABULARY, 1))
_COMMON = _rng.normal(size=VOCABULARY)
_LAST, _BEFORE_LAST, _PROMPT, _UPDATE = _rng.normal(size=(4, VOCABULARY, VOCABULARY))


def _log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _bfloat16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32).astype(float)


def _logits(last, before_last, prompt, position):
    context = _LAST[last] + 0.4 * _BEFORE_LAST[before_last] + 0.3 * _COMMON
    return _SHARPNESS[last] * context + _PROMPT[prompt] * 2 / (1 + position / 3)


def _truncate(logp, top_p, top_k):
    descending = -np.sort(-logp)
    kept = np.minimum((np.exp(descending).cumsum(-1) < top_p).sum(-1), top_k - 1)
    lowest = np.take_along_axis(descending, kept[:, None], -1)
    return _log_softmax(np.where(logp >= lowest, logp, -np.inf))


def sample(
    seed=0,
    responses=16,
    *,
    temperature=1.0,
    trainer_temperature=1.0,
    raw_logprobs=False,
    top_p=1.0,
    top_k=VOCABULARY,
    presence_penalty=0.0,
    forgets_from=LENGTH,
    other_prompt=False,
    staleness=0.0,
    logit_offset=0.0,
):
    """The arguments of a `Rollouts`. The sampler rounds its logits to bfloat16.

    `logit_offset` changes no probability, but it makes that rounding coarser. `staleness` is the
    size of an update that the sampler lacks, and may have a value for each response.
    """
    rng, rows = np.random.default_rng(seed), np.arange(responses)
    prompt, last, before_last = rng.integers(VOCABULARY, size=(3, responses))
    seen, columns = np.zeros((responses, VOCABULARY)), []
    for position in range(LENGTH):
        trainer = _log_softmax(_logits(last, before_last, prompt, position) / trainer_temperature)
        remembered = before_last if position < forgets_from else 0
        logits = _logits(last, remembered, prompt - other_prompt, position)
        logits = _bfloat16(logits + np.reshape(staleness, (-1, 1)) * _UPDATE[last] + logit_offset)
        drawn_from = _log_softmax((logits - presence_penalty * seen) / temperature)
        if top_p < 1 or top_k < VOCABULARY:
            drawn_from = _truncate(drawn_from, top_p, top_k)
        token = (np.exp(drawn_from).cumsum(-1) < rng.random((responses, 1))).sum(-1)
        reported = _log_softmax(logits) if raw_logprobs else drawn_from
        entropy = -(np.exp(trainer) * trainer).sum(-1)
        columns.append((trainer[rows, token], reported[rows, token], entropy, token))
        seen[rows, token], last, before_last = 1, token, last
    names = ("logp", "rollout_logp", "entropy", "tokens")
    batch = {name: np.stack([each[i] for each in columns], 1) for i, name in enumerate(names)}
    return {**batch, "mask": np.arange(LENGTH) < rng.integers(48, LENGTH + 1, (responses, 1))}

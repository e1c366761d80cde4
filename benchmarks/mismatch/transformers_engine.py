"""Samples with transformers and a KV cache. Each row of a batch has settings of its own."""

import numpy as np
import torch

from benchmarks.mismatch.conversations import Response, empty_responses
from benchmarks.mismatch.models import load_model, load_tokenizer
from benchmarks.mismatch.settings import SamplerSettings


def _process(logits: torch.Tensor, settings: SamplerSettings, response: Response) -> torch.Tensor:
    """The log-probs to draw from: penalties, then temperature, then truncation, as in vLLM."""
    logits = logits.clone()
    if settings.repetition_penalty != 1:
        seen = list({*response.sampler_prompt, *response.tokens})
        before, penalty = logits[seen], settings.repetition_penalty
        logits[seen] = torch.where(before > 0, before / penalty, before * penalty)
    if settings.presence_penalty:
        logits[list(set(response.tokens))] -= settings.presence_penalty
    logp = (logits / settings.temperature).log_softmax(-1)
    if settings.top_k:
        lowest = logp.topk(settings.top_k).values[-1].item()
    elif settings.top_p < 1:
        descending = np.sort(logp.numpy())[::-1]
        lowest = descending[np.exp(descending).cumsum().searchsorted(settings.top_p)]
    elif settings.min_p:
        lowest = logp.max().item() + np.log(settings.min_p)
    else:
        return logp
    return logp.masked_fill(logp < float(lowest), -torch.inf).log_softmax(-1)


def _converse(response: Response, settings: SamplerSettings, rng, end_token: int):
    """Fills in a response. It is sent each step's logits, and yields the next token to feed."""
    logits = yield
    while True:
        for _ in range(response.turn_limit):
            logp = _process(logits, settings, response)
            cumulative = logp.exp().cumsum(-1, dtype=torch.float64).numpy()
            token = int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
            reported = logits.log_softmax(-1) if settings.raw_logprobs else logp
            response.append(token, reported[token].item())
            logits = yield token
            if token == end_token:
                break
        if not response.replies:
            yield None
            return
        recorded, shown = response.replies.pop(0)
        for token in recorded:
            response.append(token, 0.0, in_mask=False)
        for token in shown:
            logits = yield token


@torch.inference_mode()
def sample(name: str, samplers: list[SamplerSettings]) -> dict[SamplerSettings, list[Response]]:
    """One batch of responses for each of the samplers, which must share a checkpoint."""
    tokenizer, model = load_tokenizer(name), load_model(name, samplers[0].checkpoint)
    batches = {settings: empty_responses(tokenizer, settings) for settings in samplers}
    rows, prompts = [], []
    for settings, responses in batches.items():
        rng = np.random.default_rng(settings.seed)
        for response in responses:
            conversation = _converse(response, settings, rng, tokenizer.eos_token_id)
            next(conversation)
            rows.append((settings, conversation))
            prompts.append(tuple(response.sampler_prompt))

    # Each distinct prompt is read once.
    distinct = list(dict.fromkeys(prompts))
    padded = tokenizer.pad(
        {"input_ids": [list(prompt) for prompt in distinct]},
        padding_side="left",
        return_tensors="pt",
    )
    attention = padded["attention_mask"]
    positions = (attention.cumsum(-1) - 1).clamp(min=0)
    output = model(**padded, position_ids=positions, logits_to_keep=1, use_cache=True)
    cache = output.cache
    keep = torch.tensor([distinct.index(prompt) for prompt in prompts])
    logits = output.logits[keep, -1]
    cache.batch_select_indices(keep)
    attention, positions = attention[keep], positions[keep, -1:]

    while True:
        tokens = [row[1].send(line) for row, line in zip(rows, logits.float(), strict=True)]
        keep = [index for index, token in enumerate(tokens) if token is not None]
        if not keep:
            return batches
        if len(keep) < len(rows):
            cache.batch_select_indices(torch.tensor(keep))
            attention, positions = attention[keep], positions[keep]
            rows, tokens = [rows[index] for index in keep], [tokens[index] for index in keep]
        attention = torch.nn.functional.pad(attention, (0, 1), value=1)
        positions = positions + 1
        for index, (settings, _) in enumerate(rows):
            if settings.window:
                attention[index, : -settings.window] = 0
            if settings.max_position:
                positions[index].clamp_(max=settings.max_position)
        logits = model(
            torch.tensor(tokens)[:, None],
            attention_mask=attention,
            position_ids=positions,
            cache=cache,
        ).logits[:, -1]

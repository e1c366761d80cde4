"""Loads the pretrained model in each version that a case needs, and scores as a trainer does."""

from functools import cache, lru_cache, partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from benchmarks.mismatch.conversations import QUESTIONS, SYSTEM, render
from benchmarks.mismatch.settings import Checkpoint

QUANTISATION_BLOCK = 32


@cache
def load_tokenizer(name: str):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@lru_cache(maxsize=4)
def load_model(name: str, checkpoint: Checkpoint):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=checkpoint.dtype).eval()
    if checkpoint.learning_rate:
        _train(model, load_tokenizer(name), checkpoint.learning_rate)
    model.requires_grad_(False)
    if checkpoint.bits:
        _quantise(model, checkpoint.bits)
    _accumulate_in_float32(model)
    return model


def _accumulate_in_float32(model) -> None:
    """Multiplies bfloat16 matrices in float32, and rounds the result to bfloat16.

    That is the arithmetic of a bfloat16 product. PyTorch's own kernel for it is several times
    slower on a CPU without bfloat16 instructions.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module.weight.dtype == torch.bfloat16:
            matrix = (module.weight.T if isinstance(module, Conv1D) else module.weight).float()
            bias = None if module.bias is None else module.bias.float()
            module.forward = partial(_linear, matrix=matrix, bias=bias)


def _linear(inputs, matrix, bias):
    return torch.nn.functional.linear(inputs.float(), matrix, bias).to(inputs.dtype)


def _train(model, tokenizer, learning_rate: float) -> None:
    """Three REINFORCE updates on one group of the model's own responses, with made-up rewards."""
    torch.manual_seed(0)
    prompt = tokenizer(render(tokenizer, SYSTEM, QUESTIONS[0]), return_tensors="pt")
    length = 16
    ids = model.generate(
        **prompt,
        do_sample=True,
        num_return_sequences=4,
        min_new_tokens=length,
        max_new_tokens=length,
        pad_token_id=tokenizer.eos_token_id,
    )
    advantages = torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for _ in range(3):
        logits = model(ids[:, :-1], logits_to_keep=length).logits
        logp = logits.log_softmax(-1).gather(-1, ids[:, -length:, None])[..., 0]
        (-advantages * logp).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def _quantise(model, bits: int) -> None:
    """Rounds each layer's matrices to the nearest level, with one scale for each block."""
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
            blocks = matrix.float().reshape(-1, QUANTISATION_BLOCK)
            scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
            matrix.copy_(((blocks / scale).round() * scale).reshape(matrix.shape))


@cache
def score(
    name: str,
    checkpoint: Checkpoint,
    temperature: float,
    sequences: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...],
) -> list[tuple[list[float], list[float]]]:
    """The trainer's log-probs and entropies of each (prompt, response), from one forward pass."""
    model = load_model(name, checkpoint)
    rows = [torch.tensor(prompt + tokens[:-1]) for prompt, tokens in sequences]
    # Padding on the right needs no mask: no token attends to a later one.
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    skipped = min(len(prompt) for prompt, _ in sequences) - 1
    output = model(ids, logits_to_keep=ids.shape[1] - skipped, use_cache=False)
    scores = []
    for logits, (prompt, tokens) in zip(output.logits, sequences, strict=True):
        logits = logits[len(prompt) - 1 - skipped :][: len(tokens)]
        logp = (logits.float() / temperature).log_softmax(-1)
        entropy = -(logp.exp() * logp).sum(-1)
        scores.append((logp[range(len(tokens)), tokens].tolist(), entropy.tolist()))
    return scores

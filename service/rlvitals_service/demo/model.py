"""A tiny language model, and the lower-precision copy of it that writes the rollouts."""

import copy

import torch
from torch import Tensor, nn

from rlvitals_service.demo.scenario import Conditions
from rlvitals_service.demo.task import EOS, MAX_TOKENS, WORDS, previous_words

_WIDTH = 48
_TOOL_POSITIONS = range(2, 6)


class LanguageModel(nn.Module):
    """Predicts a token from the one before it and the number of words still to write."""

    def __init__(self) -> None:
        super().__init__()
        self.word = nn.Embedding(WORDS + 1, _WIDTH)
        self.remaining = nn.Embedding(2 * MAX_TOKENS, _WIDTH)
        self.block = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH))
        self.norm = nn.LayerNorm(_WIDTH, elementwise_affine=False)
        self.head = nn.Linear(_WIDTH, WORDS + 1)
        with torch.no_grad():
            self.remaining.weight *= 0.6
            # Start like a base model, with firm preferences and a habit of ending sentences.
            # From flat logits, the sampler's rounding error would grow as the weights did.
            self.head.weight *= 3
            self.head.weight[EOS] = 0
            self.head.bias[EOS] = 3.5

    def forward(self, previous: Tensor, remaining: Tensor) -> Tensor:
        """Give the next token's log-probs, [..., WORDS + 1]. `remaining` may be negative."""
        hidden = self.word(previous) + self.remaining(remaining + MAX_TOKENS)
        return torch.log_softmax(self.head(self.norm(hidden + self.block(hidden))), dim=-1)

    def score(self, prompts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor]:
        """Give the log-prob of each response token and the entropy there, [sequences, tokens]."""
        remaining = prompts[:, :1] - torch.arange(responses.shape[1])
        logps = self(previous_words(prompts, responses), remaining)
        return logps.gather(2, responses[..., None])[..., 0], -(logps.exp() * logps).sum(dim=-1)


class Sampler:
    """The inference engine. Its matrices are rounded to FP8, so it never matches the model."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = copy.deepcopy(model).requires_grad_(False)

    def load_weights(self, model: LanguageModel) -> None:
        self._model.load_state_dict(
            {
                name: weight.to(torch.float8_e4m3fn if weight.ndim == 2 else torch.bfloat16)
                for name, weight in model.state_dict().items()
            }
        )

    def generate(self, prompts: Tensor, conditions: Conditions) -> tuple[Tensor, Tensor, Tensor]:
        """Sample responses. Gives tokens, their log-probs and a mask that ends with the EOS."""
        wanted, token = prompts[:, :1], prompts[:, 1:]
        tokens, token_logps = [], []
        for position in range(MAX_TOKENS):
            logits = self._model(token, wanted - position)[:, 0] / conditions.sampler_temperature
            logps = _nucleus(logits.log_softmax(dim=1), conditions.top_p)
            token = torch.multinomial(logps.exp(), 1)
            logp = logps.gather(1, token)
            if conditions.tool_output_in_mask and position in _TOOL_POSITIONS:
                token, logp = torch.randint_like(token, WORDS), torch.zeros_like(logp)
            tokens.append(token)
            token_logps.append(logp)
        if conditions.shifts_logp:
            token_logps = [torch.zeros_like(token_logps[0]), *token_logps[:-1]]
        responses = torch.cat(tokens, dim=1)
        ends = (responses == EOS).long()
        return responses, torch.cat(token_logps, dim=1), ends.cumsum(dim=1) == ends


def _nucleus(logps: Tensor, top_p: float) -> Tensor:
    """Keep each row's likeliest tokens until they add up to `top_p`, and renormalise."""
    if top_p >= 1:
        return logps
    probs, order = logps.exp().sort(dim=1, descending=True)
    is_cut = probs.cumsum(dim=1) - probs >= top_p
    return logps.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf).log_softmax(dim=1)

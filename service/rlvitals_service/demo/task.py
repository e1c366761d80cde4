"""The task: continue a word with a sentence of a given length, in a language with a hidden grammar.

The grammar says which words may follow which. The model learns it from rewards alone. Many answers
are right and there are thousands of pairs to learn, so the policy keeps moving for the whole run.
"""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

WORDS = 96
EOS = WORDS
MAX_TOKENS = 12
_FEWEST_WORDS = 4
_LONG_PROMPT_WORDS = 8
_ALLOWED_SHARE = 0.4
_SPELLINGS = ["".join(letters) for letters in product("bkmprstv", "aeio", ("n", "la", "ri"))]


class Task:
    def __init__(self) -> None:
        self._may_follow = torch.rand(WORDS + 1, WORDS + 1) < _ALLOWED_SHARE
        self._may_follow[:, EOS] = False

    def prompts(self, count: int) -> Tensor:
        """Draw [count, 2] prompts: how many words to write, and the word to continue."""
        wanted = torch.randint(_FEWEST_WORDS, MAX_TOKENS, (count,))
        return torch.stack([wanted, torch.randint(WORDS, (count,))], dim=1)

    def rewards(self, prompts: Tensor, responses: Tensor, mask: Tensor) -> Tensor:
        """Score each response by its share of right words. Missing and extra words are wrong."""
        wanted = prompts[:, 0]
        words = mask & (responses != EOS)
        asked_for = torch.arange(MAX_TOKENS) < wanted[:, None]
        right = self._may_follow[previous_words(prompts, responses), responses] & words & asked_for
        return right.sum(dim=1) / torch.maximum(words.sum(dim=1), wanted)


def with_judge_timeouts(prompts: Tensor, rewards: Tensor, chance: float) -> Tensor:
    """The rewards that come back from a judge that may fail on long prompts: NaN where it did."""
    if not chance:
        return rewards
    failed = (prompts[:, 0] >= _LONG_PROMPT_WORDS) & (torch.rand(len(rewards)) < chance)
    return rewards.masked_fill(failed, torch.nan)


def task_names(prompts: Tensor) -> list[str]:
    """Name each prompt's kind, so that the metrics can be sliced by it."""
    return [
        "long" if wanted >= _LONG_PROMPT_WORDS else "short" for wanted in prompts[:, 0].tolist()
    ]


def decode(tokens: Sequence[int]) -> list[str]:
    """Each token's text. The words are made up."""
    return ["." if token == EOS else f" {_SPELLINGS[token]}" for token in tokens]


def prompt_texts(prompts: Tensor) -> list[str]:
    return [f'Write {count} words after "{_SPELLINGS[word]}".' for count, word in prompts.tolist()]


def previous_words(prompts: Tensor, responses: Tensor) -> Tensor:
    """The token before each token of `responses`, in the same shape."""
    return torch.cat([prompts[:, 1:], responses[:, :-1]], dim=1)

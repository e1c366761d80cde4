"""One response on the host, which is the form that sampling, storage and diagnosis work on."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from rlvitals.catalog import LOG_RATIO_LIMIT

Reason = Literal["random", "worst_k3", "best_reward", "worst_reward", "group"]
REASONS: tuple[Reason, ...] = get_args(Reason)

TOTAL_REWARD = "reward"
"""The name of the reward itself, beside those of its components."""


@dataclass(kw_only=True, eq=False)
class Response:
    """One response, from its first counted token to its last. Each array has a value per token.

    Values are as the trainer gave them, so they may be NaN or infinite. Only read the arrays.

    Attributes:
        logp: The trainer's log-probs.
        mask: False on the environment's turns.
        rollout_logp: The sampler's log-probs.
        kept: False where rejection dropped the token.
        lag: The trainer's policy version less the sampler's.
        repeated: The token occurred earlier in this response.
        in_prompt: The token occurs in the prompt. None unless the prompt's ids were given.
        tokens: The token ids. They, `pieces` and `prompt` leave the trainer only with the opt-in.
        pieces: Each token's text. A character of several tokens stands on the last of them.
        rewards: The finite rewards by name. A single reward is named `reward`.
        group: Equal for the responses to one prompt, within one rank and step.
        id: The user's own id for the sample.
        labels: Its slices.
        reasons: Why it was chosen. Only those with `random` estimate anything. Every response of
            a whole batch has that reason.
        index: Its place among the sequences that its rank logged in its step.
        loops: It ends in a loop. None unless the token ids were given.
        omitted_tokens: How many tokens were cut from its end, because it was too long to send.
    """

    logp: NDArray[np.float32]
    mask: NDArray[np.bool_]
    rollout_logp: NDArray[np.float32] | None = None
    entropy: NDArray[np.float32] | None = None
    kept: NDArray[np.bool_] | None = None
    lag: NDArray[np.float32] | None = None
    repeated: NDArray[np.bool_] | None = None
    in_prompt: NDArray[np.bool_] | None = None
    tokens: NDArray[np.int32] | None = None
    pieces: list[str] | None = None
    prompt: str | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    group: int | None = None
    id: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    reasons: tuple[str, ...] = ("random",)
    index: int = 0
    loops: bool | None = None
    omitted_tokens: int = 0

    @property
    def is_random(self) -> bool:
        return "random" in self.reasons

    @property
    def reward(self) -> float | None:
        """The reward named `reward`, or else the sum of the components."""
        return total_reward(self.rewards)

    @property
    def k3(self) -> float | None:
        """The mean of `e^x - 1 - x` over the counted tokens with finite log-probs, if any."""
        if self.rollout_logp is None:
            return None
        values, valid = token_k3(self.logp, self.rollout_logp, self.mask)
        return float(values.sum() / valid.sum()) if valid.any() else None


def total_reward(rewards: dict[str, float]) -> float | None:
    return rewards.get(TOTAL_REWARD, sum(rewards.values())) if rewards else None


def token_k3(
    logp: NDArray[np.float32], rollout_logp: NDArray[np.float32], mask: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each token's k3, which is 0 where it is not valid, and whether it is counted and finite."""
    with np.errstate(all="ignore"):
        x = np.subtract(logp, rollout_logp, dtype=np.float64)
        valid = mask & np.isfinite(x)
        x = np.where(valid, x, 0.0).clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        return np.expm1(x) - x, valid

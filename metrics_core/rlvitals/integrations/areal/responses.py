"""Make a `Rollouts` of the batch that AReaL is about to compute advantages for."""

import math
from typing import Any

import torch

from rlvitals.rollouts import Rollouts


def read_rollouts(
    data: dict[str, Any], version: int, groups: list[int] | None, with_prompts: bool
) -> Rollouts:
    """Each row begins with its prompt, outside the mask.

    Args:
        version: That of the trainer's weights.
        with_prompts: Copy the prompts too. They cost a padded batch, and only text needs them.
    """
    mask, tokens, versions = data["loss_mask"] != 0, data["input_ids"], data.get("versions")
    logp, rollout_logp = data["logprobs"], None
    if data.get("prox_logp") is not None:
        # The trainer's log-probs stand one place before the tokens that they score.
        logp, rollout_logp = data["prox_logp"].roll(1, -1), logp
    return Rollouts(
        logp,
        rollout_logp,
        mask,
        tokens=tokens,
        # A token that the model did not write has the version -1.
        lag=None if versions is None else torch.where(versions < 0, math.nan, version - versions),
        rewards=data["rewards"],
        groups=groups,
        # Cutting each to its length would wait for the device. A negative id has no text.
        prompts=torch.where(mask.cumsum(-1) == 0, tokens, -1) if with_prompts else None,
    )

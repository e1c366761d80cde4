"""Whole responses of GRPO and RLOO, each logged once.

Rewards and groups are known when TRL samples, but log-probs, entropy and rejection only in the
loss. So the former are put into TRL's batch, where they follow its shuffles and splits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.dialects import component_name
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.trl.frames import Locals
from rlvitals.rollouts import Rollouts
from rlvitals.rollouts.packing import MAX_NAMED_VALUES
from rlvitals.rollouts.response import TOTAL_REWARD

_REWARDS, _GROUPS = "rlvitals_rewards", "rlvitals_groups"


def without_padding(prompt_ids: Tensor, is_padding: Tensor) -> Tensor:
    """A negative id has no text and equals no sampled token. The pad id is often also the end's."""
    return prompt_ids.masked_fill(is_padding, -1)


class GroupRollouts:
    """Follows each generation from its sampling through the first pass of training on it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._groups_sampled = self._micro_batches_left = self._sampled_at = 0

    def sampled(self, local: Locals, totals: Tensor, truncated: Sequence[bool]) -> Rollouts | None:
        """Note a new generation, and return those of its responses that the loss will never see.

        Args:
            local: The variables of the method that samples.
            totals: The reward of each of this rank's responses, or NaN.
            truncated: Whether each of them was cut off.
        """
        trainer, parts, mine = self._trainer, local["rewards_per_func"], local["process_slice"]
        self._micro_batches_left = trainer.args.steps_per_generation
        self._sampled_at = trainer.state.global_step
        rewards = torch.cat([totals[:, None], parts[mine]], dim=1)
        # One step may hold several generations, so their groups' numbers must differ.
        places = torch.arange(len(parts), device=parts.device)[mine]
        groups = self._groups_sampled + places // local["num_generations"]
        self._groups_sampled += len(parts) // local["num_generations"]
        output = local["output"]
        if output["completion_ids"] is local["completion_ids"]:  # A subclass may change the rows.
            output[_REWARDS], output[_GROUPS] = rewards, groups
        if trainer.mask_truncated_completions and any(truncated):
            return self._masked_responses(local, truncated, rewards, groups)
        return None

    def trained(self, inputs: dict[str, Any], batch: MicroBatch) -> Rollouts | None:
        """A micro-batch's responses, unless it has been trained on before."""
        if not self._micro_batches_left:
            return None
        self._micro_batches_left -= 1
        # TRL keeps the old log-probs across an update, but not their entropy.
        is_same_policy = self._trainer.state.global_step == self._sampled_at
        return Rollouts(
            batch.old_logp,
            batch.rollout_logp,
            batch.mask,
            entropy=batch.entropy if is_same_policy else None,
            tokens=inputs["completion_ids"],
            kept=batch.kept,
            rewards=self._by_name(inputs[_REWARDS]) if _REWARDS in inputs else None,
            groups=inputs.get(_GROUPS),
            prompts=without_padding(inputs["prompt_ids"], inputs["prompt_mask"] == 0),
        )

    def _masked_responses(
        self, local: Locals, truncated: Sequence[bool], rewards: Tensor, groups: Tensor
    ) -> Rollouts:
        """TRL hides these from the model, so they have no log-probs. But loops are among them."""
        completions = local["completion_ids_list"]
        tokens: list[list[int]] = [
            ids if cut else [] for ids, cut in zip(completions, truncated, strict=True)
        ]
        written = local.get("tool_mask_list") or [np.ones(len(ids)) for ids in tokens]
        return Rollouts(
            [np.full(len(ids), np.nan) for ids in tokens],
            None,
            [mask[: len(ids)] for mask, ids in zip(written, tokens, strict=True)],
            tokens=tokens,
            kept=False,
            rewards=self._by_name(rewards),
            groups=groups,
            prompts=without_padding(local["prompt_ids"], local["prompt_mask"] == 0),
        )

    def _by_name(self, rewards: Tensor) -> dict[str, Tensor]:
        totals, *parts = rewards.unbind(1)
        columns = {TOTAL_REWARD: totals}
        for place, function in enumerate(self._trainer.reward_func_names[: MAX_NAMED_VALUES - 1]):
            name = component_name(function)
            if name in columns:  # Such as two lambdas.
                name = component_name(f"{place}/{function}")
            columns[wire.safe_label(name)] = parts[place]
        return columns

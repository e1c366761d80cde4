"""Whole responses of GRPO and RLOO, each logged once.

Rewards and groups are known when TRL samples, but log-probs, entropy and rejection only in the
loss. So the former are put into TRL's batch, where they follow its shuffles and splits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.trl.columns import SliceValues, of_rows
from rlvitals.integrations.trl.frames import Locals
from rlvitals.integrations.trl.rewards import GatheredRewards, rewards_by_name
from rlvitals.rollouts import Rollouts

_REWARDS, _GROUPS, _ROWS = "rlvitals_rewards", "rlvitals_groups", "rlvitals_rows"


def without_padding(prompt_ids: Tensor, is_padding: Tensor) -> Tensor:
    """A negative id has no text and equals no sampled token. The pad id is often also the end's."""
    return prompt_ids.masked_fill(is_padding, -1)


class GroupRollouts:
    """Follows each generation from its sampling through the first pass of training on it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._groups_sampled = self._micro_batches_left = self._sampled_at = 0
        self._slices: SliceValues = {}

    def sampled(
        self,
        local: Locals,
        gathered: GatheredRewards,
        truncated: Sequence[bool],
        slices: SliceValues,
    ) -> Rollouts | None:
        """Note a new generation, and return those of its responses that the loss will never see.

        Args:
            local: The variables of the method that samples.
            truncated: Whether each of this rank's responses was cut off.
        """
        trainer, self._slices = self._trainer, slices
        self._micro_batches_left = trainer.args.steps_per_generation
        self._sampled_at = trainer.state.global_step
        # One step may hold several generations, so their groups' numbers must differ.
        rewards, groups = gathered.table(), gathered.groups(self._groups_sampled)
        self._groups_sampled += gathered.group_count
        output = local["output"]
        if output["completion_ids"] is local["completion_ids"]:  # A subclass may change the rows.
            output[_REWARDS], output[_GROUPS] = rewards, groups
            if slices:  # On the host, so that reading them back waits for nothing.
                output[_ROWS] = torch.arange(len(truncated))
        if trainer.mask_truncated_completions and any(truncated):
            return self._masked_responses(local, truncated, rewards, groups)
        return None

    def slices_of(self, inputs: dict[str, Any]) -> SliceValues | None:
        """The labels of a micro-batch's rows."""
        return of_rows(self._slices, inputs[_ROWS].numpy()) if _ROWS in inputs else None

    def trained(self, inputs: dict[str, Any], batch: MicroBatch) -> Rollouts | None:
        """A micro-batch's responses, unless it has been trained on before."""
        if not self._micro_batches_left:
            return None
        self._micro_batches_left -= 1
        # TRL keeps the old log-probs across an update, but not their entropy.
        is_same_policy = self._trainer.state.global_step == self._sampled_at
        rewards = inputs.get(_REWARDS)
        return Rollouts(
            batch.old_logp,
            batch.rollout_logp,
            batch.mask,
            entropy=batch.entropy if is_same_policy else None,
            tokens=inputs["completion_ids"],
            kept=batch.kept,
            rewards=None if rewards is None else rewards_by_name(self._trainer, rewards),
            groups=inputs.get(_GROUPS),
            labels=batch.slices,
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
            rewards=rewards_by_name(self._trainer, rewards),
            labels=self._slices,
            groups=groups,
            prompts=without_padding(local["prompt_ids"], local["prompt_mask"] == 0),
        )

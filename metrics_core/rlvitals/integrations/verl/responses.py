"""Make a `Rollouts` of a batch in the driver, which sees each response once, before any update.

The driver's tensors are on the host, so nothing here waits for a device.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.integrations.patching import PatchedCall
from rlvitals.integrations.verl.correction import read_correction
from rlvitals.integrations.verl.rollouts import RolloutColumns, reward_components
from rlvitals.rollouts import Rollouts
from rlvitals.rollouts.packing import MAX_NAMED_VALUES
from rlvitals.rollouts.response import TOTAL_REWARD


class TokenIds(NamedTuple):
    """Each row's token ids, without padding."""

    prompts: Sequence[Tensor]
    responses: Sequence[Tensor]


def read_rollouts(
    batch: Any,
    columns: RolloutColumns,
    ids: TokenIds,
    *,
    step: int,
    bypass: bool,
    entropy: PatchedCall | None,
    correction: PatchedCall | None,
) -> Rollouts:
    """Read the padded tensors that verl is about to compute advantages from.

    Args:
        bypass: The old log-probs are the sampler's own, so there is nothing to compare them with.
        entropy: The call that averaged the old policy's entropy.
        correction: The call that corrected the batch. It has the mask from before rejection.
    """
    mask, kept = batch["response_mask"], None
    if correction:
        corrected = read_correction(correction)
        mask, kept = corrected.mask, corrected.kept
    is_real = torch.tensor([final is not None for final in columns.scored_by])
    inside = torch.arange(mask.shape[1]) < torch.tensor(columns.lengths)[:, None]

    def packed(values: Tensor | None) -> Tensor | None:
        """verl pads to the longest response allowed, which may be far more than most need."""
        return None if values is None else values[inside]

    lags = columns.origins.lags(step)
    return Rollouts(
        packed(batch["old_log_probs"]),
        None if bypass else packed(batch.get("rollout_log_probs", None)),
        packed((mask != 0) & is_real[:, None]),
        entropy=packed(entropy["loss_mat"]) if entropy else None,
        tokens=torch.cat(list(ids.responses)),
        kept=packed(kept),
        lag=None if lags is None else torch.tensor(lags)[:, None],
        rewards=_rewards(batch["token_level_scores"], columns),
        groups=columns.groups,
        ids=columns.origins.ids,
        labels=columns.origins.mismatch_labels(),
        prompts=ids.prompts,
        cu_seqlens=[0, *accumulate(columns.lengths)],
    )


def _rewards(scores: Tensor, columns: RolloutColumns) -> dict[str, Tensor]:
    """Each row has the rewards of its rollout, and those of an invalid rollout are NaN."""
    rows = [row if final is None else final for row, final in enumerate(columns.scored_by)]
    rewards = {TOTAL_REWARD: scores.sum(-1)[rows]}
    for key, values in islice(reward_components(columns, rows).items(), MAX_NAMED_VALUES - 1):
        rewards.setdefault(wire.safe_label(key) or TOTAL_REWARD, values)
    valid = columns.valid(rows)
    return {name: torch.where(valid, values, math.nan) for name, values in rewards.items()}

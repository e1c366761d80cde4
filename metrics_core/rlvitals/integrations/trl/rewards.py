"""The rewards of one generation, for the trainers that keep them as TRL does."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.devices.placement import to_device
from rlvitals.dialects import component_name
from rlvitals.integrations.trl.columns import SliceValues
from rlvitals.rollouts.packing import MAX_NAMED_VALUES
from rlvitals.rollouts.response import TOTAL_REWARD
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure


def per_rollout(
    values: Mapping[str, Any], slices: SliceValues, mask: Tensor | None = None
) -> Stats:
    """Measure values of which there is one for each of this rank's rollouts."""
    stats = measure(values, None if mask is None else mask[:, None])
    return stats.label(slices) if slices else stats


class GatheredRewards:
    """The trainer has gathered every rank's rewards, so a group that spans ranks is whole here.

    Args:
        parts: `[rollouts, functions]`. NaN is a task that the function does not judge.
        mine: This rank's rows.
    """

    def __init__(self, trainer: Any, parts: Tensor, mine: slice, group_size: int) -> None:
        self._names = trainer.reward_func_names
        self._parts, self._mine, self._group_size = parts, mine, group_size
        weights: Tensor = to_device(trainer.reward_weights, parts.device)
        self._totals = (parts * weights).nansum(1).masked_fill(parts.isnan().all(1), math.nan)
        self.group_count = len(parts) // group_size

    def stats(self, advantages: Tensor | None, slices: SliceValues) -> Stats:
        """This rank's statistics, given every rank's `advantages`."""
        totals = self._totals[self._mine]
        valid = totals.isfinite()
        shares = {"invalid_fraction": ~valid}
        if advantages is not None:
            shares["zero_advantage_fraction"] = ~self._teaches(advantages)[self._mine]
        stats = per_rollout({"reward": totals[:, None]}, slices, valid)
        stats += per_rollout(shares, slices)
        for name, scores in zip(self._names, self._parts[self._mine].T, strict=True):
            stats += per_rollout({component_name(name): scores[:, None]}, slices, scores.isfinite())
        return stats

    def table(self) -> Tensor:
        """For each of this rank's rollouts, its weighted sum and then each function's score."""
        return torch.cat([self._totals[self._mine, None], self._parts[self._mine]], dim=1)

    def groups(self, first: int) -> Tensor:
        """The group of each of this rank's rollouts, numbered from `first`."""
        places = torch.arange(len(self._parts), device=self._parts.device)[self._mine]
        return first + places // self._group_size

    def _teaches(self, advantages: Tensor) -> Tensor:
        """Clipping, a KL penalty or normalising each function can part or join equal sums."""
        # Some trainers leave out a rollout that no function judged, and others score it 0.
        trained = self._totals.isfinite() | (advantages.nan_to_num() != 0)
        trained, advantages = (each.view(-1, self._group_size) for each in (trained, advantages))
        best = advantages.masked_fill(~trained, -math.inf).amax(1, keepdim=True)
        worst = advantages.masked_fill(~trained, math.inf).amin(1, keepdim=True)
        return (trained & (best > worst)).flatten()


def rewards_by_name(trainer: Any, table: Tensor) -> dict[str, Tensor]:
    """The columns of `GatheredRewards.table`, as `Rollouts` takes them."""
    totals, *parts = table.unbind(1)
    columns = {TOTAL_REWARD: totals}
    for place, function in enumerate(trainer.reward_func_names[: MAX_NAMED_VALUES - 1]):
        name = component_name(function)
        if name in columns:  # Such as two lambdas.
            name = component_name(f"{place}/{function}")
        columns[wire.safe_label(name)] = parts[place]
    return columns

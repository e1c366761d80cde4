"""A batch's rollouts: what is reported of them, and the estimators that leave out invalid ones."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals.dialects import component_name
from rlvitals.integrations.patching import HookWarnings, PatchedCall
from rlvitals.integrations.verl.origins import Origins
from rlvitals.stats import Stats
from rlvitals.tensors.advantages import group_advantages
from rlvitals.tensors.measure import measure

INVALID_KEY = "invalid"
"""The key that a reward function or an agent loop sets on a rollout that failed."""

ESTIMATORS = ("rlvitals_grpo", "rlvitals_rloo")
# `score` repeats the reward, and DAPO's `overlong` is a flag that is better when it is low.
_NOT_COMPONENTS = (INVALID_KEY, "score", "overlong")
_VERL_GROUP_BASELINES = ("grpo", "rloo")


@dataclass(frozen=True)
class RolloutColumns:
    """What verl knows of a batch apart from its tensors. Each field has a value per row.

    Attributes:
        flags: Each row's `INVALID_KEY`, or None.
        scored_by: The row that stands for this row's rollout, since an agent loop may give
            several. None for padding.
        reward_extras: What the reward function returned beside each row's score.
        total_lengths: Of the prompt and the response together.
    """

    groups: Sequence[Any]
    lengths: Sequence[int]
    flags: Sequence[Any]
    scored_by: Sequence[int | None]
    reward_extras: Sequence[Mapping[str, Any]]
    total_lengths: Sequence[int]
    origins: Origins

    @property
    def final_rows(self) -> list[int]:
        """One row for each rollout."""
        return [row for row, final in enumerate(self.scored_by) if row == final]

    def valid(self, rows: list[int]) -> Tensor:
        # A column that some rows lack holds None or NaN there.
        flags = [self.flags[row] for row in rows]
        return torch.tensor([not flag or flag != flag for flag in flags], dtype=torch.bool)


def set_advantages(call: PatchedCall, columns: RolloutColumns, warnings: HookWarnings) -> None:
    """Do the work of a call of verl's `compute_advantage`, for one of `ESTIMATORS`."""
    if all(flag is None for flag in columns.flags):
        warnings.warn(
            "no flag",
            f"no rollout has the key {INVALID_KEY!r}, so only those with a NaN reward are left "
            f'out. Return {{"score": ..., "{INVALID_KEY}": True or False}} from the reward '
            "function.",
        )
    name = call["adv_estimator"].removeprefix("rlvitals_")
    if name == "grpo" and not call["norm_adv_by_std_in_grpo"]:
        name = "dr_grpo"
    batch, final_rows = call["data"].batch, columns.final_rows
    rewards = batch["token_level_rewards"].sum(-1)
    groups = [columns.groups[row] for row in final_rows]
    scored = group_advantages(
        rewards[final_rows], groups, valid=columns.valid(final_rows), estimator=name
    )
    by_final = dict(zip(final_rows, scored.advantages.tolist(), strict=True))
    by_row = [0.0 if final is None else by_final[final] for final in columns.scored_by]
    advantages = scored.advantages.new_tensor(by_row)[:, None] * batch["response_mask"]
    batch["advantages"] = batch["returns"] = advantages


def reward_stats(
    scores: Tensor, columns: RolloutColumns, config: Any, warnings: HookWarnings
) -> Stats:
    """Measure `scores`, which are per token and from before any KL penalty, once per rollout."""
    final_rows = columns.final_rows
    rewards, valid = scores.sum(-1)[final_rows], columns.valid(final_rows)
    groups = [columns.groups[row] for row in final_rows]
    # A KL penalty makes equal rewards unequal, and a teacher teaches whatever they are.
    shaped = config.algorithm.use_kl_in_reward or (config.get("distillation") or {}).get("enabled")
    estimator = None if shaped else config.algorithm.adv_estimator
    if estimator in ESTIMATORS:
        stats = group_advantages(rewards, groups, valid=valid).stats
    else:
        valid &= rewards.isfinite()
        shares = {"invalid_fraction": ~valid}
        if estimator in _VERL_GROUP_BASELINES:
            shares["zero_advantage_fraction"] = _teaches_nothing(rewards.tolist(), groups)
        else:
            warnings.absent(
                "zero_advantage_fraction", "with these settings, equal rewards may teach."
            )
        stats = measure({"reward": rewards}, valid[:, None])
        stats += measure(shares, torch.ones_like(valid)[:, None])
    return stats.label(columns.origins.labels(final_rows))


def component_stats(columns: RolloutColumns) -> Stats:
    """Each number that the reward function returned, over the valid rollouts that have it."""
    rows = columns.final_rows
    stats, valid = Stats(), columns.valid(rows)
    for key, scores in reward_components(columns, rows).items():
        stats += measure({component_name(key): scores}, (valid & scores.isfinite())[:, None])
    return stats.label(columns.origins.labels(rows))


def reward_components(columns: RolloutColumns, rows: list[int]) -> dict[str, Tensor]:
    """Each number that the reward function returned for `rows`. It is NaN where a row lacks it."""
    extras, components = [columns.reward_extras[row] for row in rows], {}
    for key in dict.fromkeys(key for extra in extras for key in extra):
        values = [extra.get(key) for extra in extras]
        is_numeric = all(v is None or isinstance(v, Real | np.bool_) for v in values)
        if is_numeric and key not in _NOT_COMPONENTS:
            numbers = [math.nan if value is None else float(value) for value in values]
            components[key] = torch.tensor(numbers, dtype=torch.float64)
    return components


def _teaches_nothing(rewards: list[float], groups: list[Any]) -> Tensor:
    """verl's own estimators train on invalid rollouts, and give a lone one a baseline of 0."""
    by_group = defaultdict(list)
    for group, reward in zip(groups, rewards, strict=True):
        by_group[group].append(reward)
    idle = {
        group: len(set(peers)) == 1 if len(peers) > 1 else peers == [0]
        for group, peers in by_group.items()
    }
    return torch.tensor([idle[group] for group in groups])


def length_stats(columns: RolloutColumns, settings: Any) -> Stats:
    """`settings` is the section `rollout` of verl's config."""
    lengths = torch.tensor(columns.lengths)
    truncated = lengths >= settings.response_length
    if context := settings.get("max_model_len"):
        spare = 1 if settings.name == "sglang" else 0  # verl leaves SGLang one token of room.
        truncated |= torch.tensor(columns.total_lengths) >= context - spare
    real = torch.tensor([final is not None for final in columns.scored_by])
    values = {"response_length": lengths, "truncated_fraction": truncated}
    return measure(values, real[:, None]).label(columns.origins.labels())

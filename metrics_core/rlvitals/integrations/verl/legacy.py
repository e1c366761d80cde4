"""verl's legacy trainer, whose driver holds each batch whole."""

import sys
from types import ModuleType
from typing import Any

from rlvitals.integrations.patching import HookRun, PatchedCall
from rlvitals.integrations.verl import driver
from rlvitals.integrations.verl.origins import ORIGIN_KEY, VERSION_KEY, Origins
from rlvitals.integrations.verl.responses import TokenIds
from rlvitals.integrations.verl.rollouts import INVALID_KEY, RolloutColumns
from rlvitals.integrations.verl.seams import patcher


def hook(module: ModuleType) -> None:
    trainer = getattr(module, "RayPPOTrainer", module)
    patcher.hook(trainer, "_update_actor", _tell_workers, "batch")
    parameters = "data", "adv_estimator", "norm_adv_by_std_in_grpo"
    patcher.hook(module, "compute_advantage", _on_advantages, *parameters)
    driver.hook_entropy(module)
    driver.hook_trainer(trainer, driver.start, load="init_workers")


def _tell_workers(call: PatchedCall) -> HookRun:
    if watcher := driver.watching(call["self"]):
        yield from watcher.tell_workers(call["batch"].meta_info, watcher.is_last_batch)


def _on_advantages(call: PatchedCall) -> None:
    watcher, legacy = driver.current, sys.modules["verl.trainer.ppo.ray_trainer"].RayPPOTrainer
    if watcher and isinstance(watcher.trainer, legacy):  # V1 calls this too, on part of its batch.
        data = call["data"]
        watcher.on_advantages(call, lambda: _columns(data), lambda: _token_ids(data.batch))


def _columns(data: Any) -> RolloutColumns:
    columns, missing = data.non_tensor_batch, [None] * len(data)
    width = data.batch["responses"].shape[1]
    extra_keys = [key for key in data.meta_info.get("reward_extra_keys", ()) if key in columns]
    return RolloutColumns(
        groups=list(columns["uid"]),
        lengths=data.batch["attention_mask"][:, -width:].sum(-1).tolist(),
        flags=columns.get(INVALID_KEY, missing),
        scored_by=range(len(data)),
        reward_extras=[{key: columns[key][row] for key in extra_keys} for row in range(len(data))],
        total_lengths=data.batch["attention_mask"].sum(-1).tolist(),
        origins=Origins(
            sources=columns.get("data_source", missing),
            notes=columns.get(ORIGIN_KEY, missing),
            versions=columns.get(VERSION_KEY, missing),
        ),
    )


def _token_ids(batch: Any) -> TokenIds:
    """Prompts are padded on the left, and responses on the right."""
    prompts, attended = batch["prompts"], batch["attention_mask"]
    width = prompts.shape[1]
    starts, ends = (width - attended[:, :width].sum(-1)).tolist(), attended[:, width:].sum(-1)
    return TokenIds(
        prompts=[row[start:] for row, start in zip(prompts, starts, strict=True)],
        responses=[row[:end] for row, end in zip(batch["responses"], ends.tolist(), strict=True)],
    )

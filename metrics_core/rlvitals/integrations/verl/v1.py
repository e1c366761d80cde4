"""verl's V1 trainer, whose driver holds only keys, and fetches fields from a TransferQueue."""

import importlib
from types import ModuleType
from typing import Any

from rlvitals.integrations.patching import HookRun, PatchedCall
from rlvitals.integrations.verl import driver
from rlvitals.integrations.verl.origins import ORIGIN_KEY, VERSION_KEY, Origins
from rlvitals.integrations.verl.responses import TokenIds
from rlvitals.integrations.verl.rollouts import INVALID_KEY, RolloutColumns
from rlvitals.integrations.verl.seams import patcher


def hook(module: ModuleType) -> None:
    trainer = getattr(module, "PPOTrainer", module)
    patcher.hook(trainer, "_update_actor", _tell_workers, "batch")
    patcher.hook(trainer, "_compute_advantage", _keep_batch_keys, "batch")
    parameters = "data", "adv_estimator", "norm_adv_by_std_in_grpo"
    patcher.hook(module, "compute_advantage_for_multi_trajectories", _on_advantages, *parameters)
    driver.hook_entropy(module)
    driver.hook_trainer(trainer, driver.start, load="init")


def _tell_workers(call: PatchedCall) -> HookRun:
    trainer = call["self"]
    if watcher := driver.watching(trainer):
        # An asynchronous trainer sends several batches in each step.
        sent = getattr(trainer, "local_trigger_step", 0) + 1
        ends_step = sent >= getattr(trainer, "parameter_sync_step", 1)
        yield from watcher.tell_workers(call["batch"].extra_info, ends_step)


def _keep_batch_keys(call: PatchedCall) -> None:
    if watcher := driver.watching(call["self"]):
        watcher.batch_keys = call["batch"]


def _on_advantages(call: PatchedCall) -> None:
    if (watcher := driver.current) and (batch := watcher.batch_keys) is not None:
        watcher.on_advantages(call, lambda: _columns(batch), lambda: _token_ids(batch))


def _fetch(batch: Any, names: list[str]) -> Any:
    """The queue skips the fields that it lacks."""
    return importlib.import_module("transfer_queue").kv_batch_get(
        keys=batch.keys, partition_id=batch.partition_id, select_fields=names
    )


def _token_ids(batch: Any) -> TokenIds:
    fields = _fetch(batch, ["prompts", "responses"])
    return TokenIds(fields["prompts"].unbind(), fields["responses"].unbind())


def _columns(batch: Any) -> RolloutColumns:
    """Fetch the few small fields that verl leaves behind."""
    names = ["uid", "data_source", "extra_fields", INVALID_KEY]
    fields = _fetch(batch, names)
    groups, sources, extras, flags = (
        fields.get(name).tolist() if name in fields else [None] * len(batch) for name in names
    )
    return RolloutColumns(
        groups=groups,
        lengths=[tag["response_len"] for tag in batch.tags],
        flags=[_flag(flag, extra or {}) for flag, extra in zip(flags, extras, strict=True)],
        scored_by=_final_rows(batch),
        reward_extras=[(extra or {}).get("reward_extra_info") or {} for extra in extras],
        total_lengths=[tag["seq_len"] for tag in batch.tags],
        origins=Origins(
            sources=sources,
            notes=[(extra or {}).get(ORIGIN_KEY) for extra in extras],
            versions=[tag.get(VERSION_KEY) for tag in batch.tags],
        ),
    )


def _flag(from_reward_model: Any, extra: Any) -> Any:
    """A rollout is invalid if any of the three sources says so. None if none has the key."""
    from_reward_function = (extra.get("reward_extra_info") or {}).get(INVALID_KEY)
    given = [from_reward_model, from_reward_function, extra.get(INVALID_KEY)]
    return max((flag for flag in given if flag is not None and flag == flag), default=None)


def _final_rows(batch: Any) -> list[int | None]:
    """A key is `<uid>_<session>_<output>`, and a session's last output carries its reward."""
    keys = [key.rsplit("_", 1) for key in batch.keys]
    in_order = sorted(range(len(keys)), key=lambda row: int(keys[row][1]))
    final = {keys[row][0]: row for row in in_order}
    return [
        None if tag.get("is_padding") else final[session]
        for (session, _), tag in zip(keys, batch.tags, strict=True)
    ]

"""verl's V1 trainer, whose driver holds only keys, and fetches fields from a TransferQueue."""

import importlib
from types import ModuleType
from typing import Any

from rlvitals.integrations.verl import driver
from rlvitals.integrations.verl.hooks import Call, around
from rlvitals.integrations.verl.rollouts import FLAG, Rollouts


def hook(module: ModuleType) -> None:
    trainer = getattr(module, "PPOTrainer", module)
    around(trainer, "_update_actor", "batch", hook=_update_actor)
    around(trainer, "_compute_advantage", "batch", hook=_note_batch)
    parameters = "data", "adv_estimator", "norm_adv_by_std_in_grpo"
    around(module, "compute_advantage_for_multi_trajectories", *parameters, hook=_advantages)
    driver.hook_trainer(module, trainer)


def _update_actor(call: Call) -> Any:
    trainer = call["self"]
    if not (watch := driver.of(trainer)):
        return call()
    # An asynchronous trainer sends several batches in each step.
    sent = getattr(trainer, "local_trigger_step", 0) + 1
    ends_step = sent >= getattr(trainer, "parameter_sync_step", 1)
    return watch.update_actor(call, call["batch"].extra_info, ends_step)


def _note_batch(call: Call) -> Any:
    if watch := driver.of(call["self"]):
        watch.rollouts = lambda: _rollouts(call["batch"])
    return call()


def _advantages(call: Call) -> Any:
    watch = driver.current
    return watch.advantages(call, watch.rollouts) if watch and watch.rollouts else call()


def _rollouts(batch: Any) -> Rollouts:
    """Fetch the few small fields that verl leaves behind. The queue skips those that it lacks."""
    names = ["uid", "data_source", "extra_fields", FLAG]
    fields = importlib.import_module("transfer_queue").kv_batch_get(
        keys=batch.keys, partition_id=batch.partition_id, select_fields=names
    )
    groups, sources, extras, flags = (
        fields.get(name).tolist() if name in fields else [None] * len(batch) for name in names
    )
    return Rollouts(
        groups=groups,
        sources=sources,
        lengths=[tag["response_len"] for tag in batch.tags],
        flags=[_flag(flag, extra or {}) for flag, extra in zip(flags, extras, strict=True)],
        scored_by=_final_rows(batch),
    )


def _flag(from_reward_model: Any, extra: Any) -> Any:
    from_reward_function = (extra.get("reward_extra_info") or {}).get(FLAG)
    given = [from_reward_model, from_reward_function, extra.get(FLAG)]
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

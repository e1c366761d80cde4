"""verl's legacy trainer, whose driver holds each batch whole."""

import sys
from types import ModuleType
from typing import Any

from rlvitals.integrations.verl import driver
from rlvitals.integrations.verl.hooks import Call, around
from rlvitals.integrations.verl.rollouts import FLAG, Rollouts


def hook(module: ModuleType) -> None:
    trainer = getattr(module, "RayPPOTrainer", module)
    around(trainer, "_update_actor", "batch", hook=_update_actor)
    parameters = "data", "adv_estimator", "norm_adv_by_std_in_grpo"
    around(module, "compute_advantage", *parameters, hook=_advantages)
    driver.hook_trainer(module, trainer)


def _update_actor(call: Call) -> Any:
    watch = driver.of(call["self"])
    return watch.update_actor(call, call["batch"].meta_info, ends_step=True) if watch else call()


def _advantages(call: Call) -> Any:
    watch, legacy = driver.current, sys.modules["verl.trainer.ppo.ray_trainer"].RayPPOTrainer
    if watch and isinstance(watch.trainer, legacy):  # V1 calls this too, on part of its batch.
        return watch.advantages(call, lambda: _rollouts(call["data"]))
    return call()


def _rollouts(data: Any) -> Rollouts:
    columns, missing = data.non_tensor_batch, [None] * len(data)
    width = data.batch["responses"].shape[1]
    return Rollouts(
        groups=list(columns["uid"]),
        sources=columns.get("data_source", missing),
        lengths=data.batch["attention_mask"][:, -width:].sum(-1).tolist(),
        flags=columns.get(FLAG, missing),
        scored_by=range(len(data)),
    )

"""What is recorded as the config of a trainer that is built on transformers'."""

import dataclasses
from typing import Any


def trainer_config(trainer: Any) -> dict[str, Any]:
    """Its arguments, and what a sweep varies outside them: the model, rewards and adapter."""
    model = trainer.model
    model = getattr(model, "policy", model)  # PPO wraps the policy together with its critic.
    outside = {
        "trainer_class": type(trainer).__name__,
        "model_name_or_path": getattr(model, "name_or_path", None),
        "reward_func_names": getattr(trainer, "reward_func_names", None),
        "peft_config": getattr(model, "peft_config", None),
    }
    # Not `to_dict()`, which hides `eos_token` as if it were a secret.
    arguments = {
        field.name: getattr(trainer.args, field.name, None)
        for field in dataclasses.fields(trainer.args)
    }
    return {name: value for name, value in outside.items() if value} | arguments

"""Watch a TRL trainer. Neither TRL nor transformers is imported until there is one to watch."""

from typing import Any

from rlvitals.integrations.on_alert import read_action
from rlvitals.integrations.patching import Patcher
from rlvitals.integrations.trl import grpo, ppo
from rlvitals.integrations.trl.frames import TRL
from rlvitals.reporting.reporter import Reporter

_HOOKS: dict[str, type[grpo.GrpoHooks | grpo.RlooHooks | ppo.PpoHooks]] = {
    "GRPOTrainer": grpo.GrpoHooks,
    "RLOOTrainer": grpo.RlooHooks,
    "PPOTrainer": ppo.PpoHooks,
}


def attach(
    trainer: Any,
    run: str,
    url: str | None = None,
    *,
    on_alert: str | None = None,
    text: bool | None = None,
) -> Reporter:
    """Report a TRL trainer's run. Call it on every rank, before `trainer.train()`.

    It raises if this trainer can't be watched, and then leaves it as it was. Afterwards it only
    warns. A second call returns the same reporter, and moves it if `run` or `url` differs.
    The run ends when `train()` does, and goes on with the next `train()`.

    Args:
        trainer: A `GRPOTrainer`, `RLOOTrainer` or `PPOTrainer`.
        run: The run's name, the same on every rank and after a restart.
        url: The sidecar. By default `RLVITALS_URL`, or the one on this machine.
        on_alert: On a critical alert, "save" saves a checkpoint, and "stop" saves one and ends
            `train()`. By default `RLVITALS_ON_ALERT`, or "off".
        text: Send the prompts, text and token ids of the sampled rollouts, decoded by the trainer's
            tokenizer. By default `RLVITALS_TEXT`, or False.
    """
    base, action = _trl_class(trainer), read_action(on_alert)
    from rlvitals.integrations.trl.callback import StepCallback
    from rlvitals.integrations.trl.saving import SavingCallback

    callback: StepCallback | None = getattr(trainer, "_rlvitals", None)
    if callback:
        callback.reporter.point_at(run, url, text)
        if on_alert is not None:
            trainer._rlvitals_saving.action = action
        return callback.reporter
    _check_ranks_have_their_own_data(trainer)
    hooks = _HOOKS[base.__name__](trainer, base)
    trainer._rlvitals = callback = StepCallback(trainer, run, url, text)
    hooks.install(callback)
    patcher, reporter = Patcher(TRL, callback.warnings), callback.reporter
    trainer._rlvitals_saving = saving = SavingCallback(trainer, reporter, callback.warnings, action)
    if base.__name__ == "PPOTrainer":
        saving.stop_by_raising()
    patcher.hook(trainer, "train", lambda call: reporter.follow_training())
    patcher.hook(trainer, "evaluate", lambda call: reporter.follow_evaluation())
    trainer.add_callback(callback)
    trainer.add_callback(saving)
    return reporter


def _trl_class(trainer: Any) -> type:
    for each in reversed(type(trainer).__mro__):
        if each.__name__ in _HOOKS and each.__module__.startswith("trl."):
            return each
    raise TypeError(
        f"attach takes an instance of one of TRL's {', '.join(_HOOKS)}, not a "
        f"{type(trainer).__name__}. For another loop, use rlvitals.Reporter."
    )


def _check_ranks_have_their_own_data(trainer: Any) -> None:
    """TRL takes every process for a data-parallel rank when it shares out rollouts, as we do."""
    for short, kind in ("tp", "tensor"), ("cp", "context"), ("sp", "sequence"):
        size = getattr(trainer, f"get_{short}_size", None)
        if size and size() > 1:
            raise TRL.unsupported(f"under {kind} parallelism, tokens would count more than once")

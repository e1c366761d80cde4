"""Watch a TRL trainer, or one that is built on TRL's.

Neither TRL nor transformers is imported until there is a trainer to watch.
"""

from collections.abc import Iterable
from typing import Any

from rlvitals.integrations.on_alert import read_action
from rlvitals.integrations.patching import Patcher
from rlvitals.integrations.trl.columns import checked_columns
from rlvitals.reporting.reporter import Reporter


def attach(
    trainer: Any,
    run: str,
    url: str | None = None,
    *,
    on_alert: str | None = None,
    text: bool | None = None,
    slices: str | Iterable[str] = (),
    tags: Iterable[str] = (),
) -> Reporter:
    """Report a trainer's run. Call it on every rank, before `trainer.train()`.

    Where it can't reach the trainer's tensors, it says so once and reports the trainer's own log.
    It raises only for a wrong argument, and then leaves the trainer as it was. A second call
    returns the same reporter, and moves it if `run` or `url` differs.
    The run ends when `train()` does, and goes on with the next `train()`.

    Args:
        trainer: A `GRPOTrainer`, `RLOOTrainer` or `PPOTrainer` of TRL, ms-swift or Unsloth.
        run: The run's name, the same on every rank and after a restart.
        url: The sidecar. By default `RLVITALS_URL`, or the one on this machine.
        on_alert: On a critical alert, "save" saves a checkpoint, and "stop" saves one and ends
            `train()`. By default `RLVITALS_ON_ALERT`, or "off".
        text: Send the prompts, text and token ids of the sampled rollouts, decoded by the trainer's
            tokenizer. By default `RLVITALS_TEXT`, or False.
        slices: Columns of the data set, by which statistics and rollouts are labelled.
        tags: Texts to find the run by. The trainer's config is recorded in any case.
    """
    from rlvitals.integrations.trl.kinds import kind_of

    kind, action = kind_of(trainer), read_action(on_alert)
    columns = checked_columns(slices, trainer)
    from rlvitals.integrations.trl.callback import StepCallback
    from rlvitals.integrations.trl.saving import SavingCallback
    from rlvitals.integrations.trl.timing import PhaseHooks

    callback: StepCallback | None = getattr(trainer, "_rlvitals", None)
    if callback:
        callback.reporter.point_at(run, url, text)
        callback.record_config(tags)
        callback.columns = columns or callback.columns
        if on_alert is not None:
            trainer._rlvitals_saving.action = action
        return callback.reporter
    trainer._rlvitals = callback = StepCallback(trainer, kind.dialect, run, url, text)
    callback.columns = columns
    callback.record_config(tags)
    kind.install(trainer, callback)
    patcher, reporter = Patcher(kind.seams, callback.warnings), callback.reporter
    trainer._rlvitals_saving = saving = SavingCallback(trainer, reporter, callback.warnings, action)
    if kind.base.__name__.endswith("PPOTrainer"):
        saving.stop_by_raising()
    callback.times_phases = PhaseHooks(trainer, reporter).install(patcher)
    patcher.hook(trainer, "train", lambda call: reporter.follow_training())
    patcher.hook(trainer, "evaluate", lambda call: reporter.follow_evaluation())
    trainer.add_callback(callback)
    trainer.add_callback(saving)
    return reporter

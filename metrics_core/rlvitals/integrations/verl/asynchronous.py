"""verl's one-step-off and fully asynchronous trainers.

They inherit the legacy trainer's batches, advantages and update, whose hooks serve them too. But
each has its own set-up and loop, and its own way to number steps and weights.
"""

from types import ModuleType
from typing import Any

from rlvitals import dialects
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import HookRun, PatchedCall
from rlvitals.integrations.verl import driver
from rlvitals.integrations.verl.saving import VerlSaving
from rlvitals.integrations.verl.seams import patcher


def hook_one_step_off(module: ModuleType) -> None:
    trainer = getattr(module, "OneStepOffRayTrainer", module)
    driver.hook_trainer(trainer, _start_one_step_off, load="init_workers")


def hook_fully_async(module: ModuleType) -> None:
    """The trainer is a Ray actor. Ray sends its class, hooks included, to the actor's process."""
    actor = getattr(getattr(module, "FullyAsyncTrainer", None), "__ray_metadata__", None)
    trainer = getattr(actor, "modified_class", module)
    patcher.hook(trainer, "fit_step", _follow_batch)
    driver.hook_trainer(trainer, _start_fully_async, load="init_workers")


def _start_one_step_off(call: PatchedCall) -> HookRun:
    return driver.start(call, OneStepOffDriver)


def _start_fully_async(call: PatchedCall) -> HookRun:
    return driver.start(call, FullyAsyncDriver)


def _follow_batch(call: PatchedCall) -> HookRun:
    if isinstance(watcher := driver.watching(call["self"]), FullyAsyncDriver):
        yield from watcher.follow_batch()


class OneStepOffDriver(driver.VerlDriver):
    _first_version: int | None = None

    def begin_fit(self) -> None:
        self._first_version = None
        super().begin_fit()

    @property
    def first_version(self) -> int:
        """It is first asked for in the launch's first step, once a checkpoint has been loaded."""
        if self._first_version is None:
            self._first_version = self.step - 1
        return self._first_version


class FullyAsyncDriver(driver.VerlDriver):
    """A step is all the batches that make one version of the weights, as in verl's own log."""

    _open_step: int | None = None

    @property
    def step(self) -> int:
        return self.saved_step + 1

    @property
    def saved_step(self) -> int:
        return int(self.trainer.current_param_version)

    @property
    def last_step(self) -> int:
        return int(self.trainer.total_train_steps)

    @property
    def is_last_batch(self) -> bool:
        return bool(self.trainer.local_trigger_step >= self.trainer.trigger_parameter_sync_step)

    def _make_saving(self, action: str | None) -> VerlSaving:
        if action:
            self._warnings.warn(
                "on_alert",
                "RLVITALS_ON_ALERT has no effect in the fully asynchronous trainer, which won't "
                "save or stop on an alert. Alerts still notify.",
            )
        return super()._make_saving(None)

    def follow_batch(self) -> HookRun:
        """verl logs several times for each version, so its log does not mark the step's end."""
        step = self._open_step = self.step
        try:
            yield
        finally:
            self._open_step = None
        if self.step > step:
            self.reporter.end_step(step)

    def log_scalars(self, logged: Any, step: int) -> None:
        log = read_log("verl", dialects.VERL, logged)
        if step == self._open_step:  # Before and after training, verl logs to steps that ended.
            self.reporter.log(step, log.own | log.copies)
        self.reporter.log_evaluation(step, log.evaluation)

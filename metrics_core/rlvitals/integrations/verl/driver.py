"""The role `driver`: what all of verl's trainers share."""

import time
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from types import ModuleType
from typing import Any

from rlvitals import dialects
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.on_alert import read_action
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import Hook, HookRun, HookWarnings, PatchedCall, must_succeed
from rlvitals.integrations.training import TrainingReporter, closing_on_error
from rlvitals.integrations.verl.correction import (
    SETTINGS,
    correction_detail,
    label_mismatch,
    read_correction,
)
from rlvitals.integrations.verl.launch import STEP_INFO, StepInfo
from rlvitals.integrations.verl.origins import slice_columns
from rlvitals.integrations.verl.responses import TokenIds, read_rollouts
from rlvitals.integrations.verl.rollouts import (
    ESTIMATORS,
    RolloutColumns,
    component_stats,
    length_stats,
    reward_stats,
    set_advantages,
)
from rlvitals.integrations.verl.saving import VerlSaving
from rlvitals.integrations.verl.seams import patcher, plugin_warnings
from rlvitals.reporting.identity import DefaultAttempt, setting

current: "VerlDriver | None" = None
"""Watches the process's latest trainer. verl's functions and logger don't say whose they are."""


def hook_trainer(trainer: Any, start: Hook, load: str) -> None:
    """`load` names the method that starts the workers and loads their models."""
    patcher.hook(trainer, "__init__", start, "config", activity="setting up the driver")
    patcher.hook(trainer, load, _report_failed_load)
    patcher.hook(trainer, "fit", _follow_fit)
    patcher.hook(trainer, "_save_checkpoint", _record_checkpoint)


def hook_entropy(module: ModuleType) -> None:
    patcher.hook(module, "agg_loss", _keep_entropy, "loss_mat", "loss_mask")


def hook_correction(module: ModuleType) -> None:
    name = "compute_rollout_correction_and_rejection_mask"
    parameters = "old_log_prob", "rollout_log_prob", "response_mask", *SETTINGS
    patcher.record(module, name, "correction", *parameters)  # For a worker, in bypass mode.
    patcher.hook(module, name, _keep_correction)


def hook_tracking(module: ModuleType) -> None:
    patcher.hook(getattr(module, "Tracking", module), "log", _copy_scalars, "data", "step")


def watching(trainer: Any) -> "VerlDriver | None":
    """The driver that watches `trainer`, if there is one."""
    if current and current.trainer is trainer:
        return current
    if not hasattr(trainer, "_rlvitals"):  # Otherwise the failed set-up has warned already.
        name = type(trainer).__name__
        plugin_warnings.absent("anything", f"{name} skips the set-up of verl's trainers.")
    return None


def start(call: PatchedCall, kind: "type[VerlDriver] | None" = None) -> HookRun:
    """A hook around a trainer's `__init__`. `kind` is for a trainer that needs a subclass."""
    global current
    yield
    call["self"]._rlvitals = None
    previous, current = current, None
    if previous:
        previous.reporter.close()
    current = call["self"]._rlvitals = (kind or VerlDriver)(call["self"], call["config"])


def _report_failed_load(call: PatchedCall) -> HookRun:
    return closing_on_error(lambda: current.reporter if current else None)


def _follow_fit(call: PatchedCall) -> HookRun:
    global current
    current = current or getattr(call["self"], "_rlvitals", None)
    if driver := watching(call["self"]):
        driver.begin_fit()
        try:
            yield from driver.saving.follow_fit(driver.reporter.follow_training())
        finally:
            current = None


def _record_checkpoint(call: PatchedCall) -> HookRun:
    yield
    if driver := watching(call["self"]):
        driver.saving.after_save(driver.saved_step)


def _keep_entropy(call: PatchedCall) -> None:
    """The trainers' only use of `agg_loss` is for the entropy of the old policy."""
    if current:
        current.entropy = call


def _keep_correction(call: PatchedCall) -> HookRun:
    yield
    if current:
        current.correction = call


def _copy_scalars(call: PatchedCall) -> None:
    if current:
        current.log_scalars(call["data"], call["step"])


class VerlDriver:
    """Watches one trainer.

    Attributes:
        entropy: The call that averaged the current batch's entropy, if there was one.
        correction: The call that corrected the current batch, likewise.
        batch_keys: In V1, what names the current batch in the TransferQueue.
        fits: How often `fit` has been called.
    """

    def __init__(self, trainer: Any, config: Any) -> None:
        self.trainer, self._config = trainer, config
        # The workers keep this one, although bypass mode later rewrites the driver's.
        self._loss_mode = config.actor_rollout_ref.actor.policy_loss.loss_mode
        estimator = str(config.algorithm.adv_estimator)
        self._run = setting("RUN") or (
            f"{config.trainer.project_name}/{config.trainer.experiment_name}"
        )
        with must_succeed():
            if estimator.startswith("rlvitals") and estimator not in ESTIMATORS:
                choices = ", ".join(ESTIMATORS)
                raise ValueError(f"adv_estimator is {estimator!r}. Choose one of {choices}.")
            slice_columns()
            self._attempt, action = _attempt(), read_action()
            self.reporter = TrainingReporter(
                self._run, role="driver", rank=0, world_size=1, attempt=self._attempt, config=config
            )
        self._warnings = HookWarnings(self._run)
        self.saving = self._make_saving(action)
        self.entropy: PatchedCall | None = None
        self.correction: PatchedCall | None = None
        self.batch_keys: Any = None
        self.fits = 0
        self._trained_step: int | None = None

    @property
    def step(self) -> int:
        """The step that is being trained, as verl's own log numbers it."""
        return int(self.trainer.global_steps)

    @property
    def saved_step(self) -> int:
        """The number of the checkpoint that the trainer has just saved."""
        return self.step

    @property
    def last_step(self) -> int:
        return int(self.trainer.total_training_steps)

    @property
    def is_last_batch(self) -> bool:
        """Of its step. V1 does not ask."""
        return True

    @property
    def first_version(self) -> int | None:
        """See `Origins.renumbered`."""
        return None

    def _make_saving(self, action: str | None) -> VerlSaving:
        return VerlSaving(self.trainer, self._config.trainer, self.reporter, action)

    def begin_fit(self) -> None:
        self.fits += 1
        with self._warnings.catching("copying the tokenizer"):  # V1 has none until its `init`.
            self.reporter.use_tokenizer(self.trainer.tokenizer)

    def on_advantages(
        self,
        call: PatchedCall,
        read_columns: Callable[[], RolloutColumns],
        read_ids: Callable[[], TokenIds],
    ) -> None:
        """Report the batch whose advantages `call` is to compute, and run our own estimators."""
        columns = None
        if call["adv_estimator"] in ESTIMATORS:
            with must_succeed():  # The training depends on these advantages.
                columns = read_columns()
                set_advantages(call, columns, self._warnings)
            call.result, call.skip = call["data"], True
        with self._warnings.catching("measuring rollouts"):
            columns = columns or read_columns()
            columns = replace(columns, origins=columns.origins.renumbered(self.first_version))
            self._report(call["data"].batch, columns)
        if columns:
            with self._warnings.catching("logging rollouts"):
                self._log_rollouts(call["data"].batch, columns, read_ids())
        self.entropy = self.correction = None

    def tell_workers(self, extras: MutableMapping[str, Any], ends_step: bool) -> HookRun:
        """Put a `StepInfo` among a batch's `extras`, for as long as the actor is updated on it."""
        with self._warnings.catching("telling the workers the step"):
            step = self.step
            is_default = isinstance(self._attempt, DefaultAttempt)
            extras[STEP_INFO] = StepInfo(
                run=self._run,
                # A later `fit` adds one, as it does for the driver's own reporter.
                attempt=self._attempt + (max(self.fits - 1, 0) if is_default else 0),
                default_attempt=is_default,
                fit=self.fits,
                step=step,
                first_version=self.first_version,
                ends_step=ends_step,
                ends_run=ends_step and step >= self.last_step,
            )
        try:
            yield
        finally:
            extras.pop(STEP_INFO, None)

    def log_scalars(self, logged: Any, step: int) -> None:
        log = read_log("verl", dialects.VERL, logged)
        self.reporter.log(step, log.own | log.copies)
        # After a resume verl validates at the checkpoint's step. Ending that step would
        # supersede what the earlier launch trained in it.
        if step == self._trained_step:
            self.reporter.end_step(step)
            self.saving.after_step(step)
        self.reporter.log_evaluation(step, log.evaluation)

    def _report(self, batch: Any, columns: RolloutColumns) -> None:
        step = self._trained_step = self.step
        if "sampler" not in (labels := columns.origins.labels()):
            self._warnings.absent(
                "the slice sampler",
                "no agent loop of verl's asked its LLMServerClient for these rollouts, or the "
                "plugin is off in the agent loop's process.",
            )
        if mismatch := self._mismatch(batch):
            label_mismatch(mismatch, columns.origins, step)
            self.reporter.log(step, mismatch.stats())
            with self._warnings.catching("measuring verl's thresholds"):
                detail = correction_detail(mismatch, self.correction, columns.origins)
                self.reporter.log(step, detail)
        if entropy := self._old_entropy():
            entropy.slices = labels
            self.reporter.log(step, entropy.stats())
        scores = batch["token_level_scores"]
        self.reporter.log(step, reward_stats(scores, columns, self._config, self._warnings))
        self.reporter.log(step, length_stats(columns, self._config.actor_rollout_ref.rollout))
        self.reporter.log(step, component_stats(columns))

    def _log_rollouts(self, batch: Any, columns: RolloutColumns, ids: TokenIds) -> None:
        step, settings = self.step, self._config.algorithm.get("rollout_correction")
        rollouts = read_rollouts(
            batch,
            columns,
            ids,
            step=step,
            bypass=bool(settings and settings.get("bypass_mode")),
            entropy=self.entropy,
            correction=self.correction,
        )
        self.reporter.log(step, rollouts)

    def _mismatch(self, batch: Any) -> MicroBatch | None:
        if self.correction:
            return read_correction(self.correction)
        both, absent = "k3 and rejection_fraction", self._warnings.absent
        if "rollout_log_probs" not in batch:
            absent(both, "set actor_rollout_ref.rollout.calculate_log_probs=True.")
        elif not (correction := self._config.algorithm.get("rollout_correction")):
            absent("rejection_fraction", "algorithm.rollout_correction is not set.")
            return MicroBatch(
                mask=batch["response_mask"],
                recomputed_logp=batch["old_log_probs"],
                rollout_logp=batch["rollout_log_probs"],
            )
        elif not correction.get("bypass_mode"):
            absent(both, "this trainer does not call verl's rollout correction.")
        elif self._loss_mode != "bypass_mode":
            absent(
                both,
                "in bypass mode only the loss corrects, and this one doesn't. Read policy_k3 for "
                "k3, or change training with policy_loss.loss_mode=bypass_mode and "
                "policy_loss.rollout_correction, under actor_rollout_ref.actor.",
            )
        return None

    def _old_entropy(self) -> MicroBatch | None:
        actor = self._config.actor_rollout_ref.actor
        if actor.calculate_entropy or actor.entropy_coeff:  # Then the workers report it.
            return None
        if self.entropy:
            return MicroBatch(mask=self.entropy["loss_mask"], entropy=self.entropy["loss_mat"])
        self._warnings.absent("entropy", "set actor_rollout_ref.actor.calculate_entropy=True.")
        return None


def _attempt() -> int:
    """The driver picks the launch's attempt, and tells the workers."""
    text = setting("ATTEMPT")
    if text is None:
        return DefaultAttempt(time.time())
    if not text.isdecimal():
        raise ValueError(f"RLVITALS_ATTEMPT is {text!r}. Give a whole number, or unset it.")
    return int(text)

"""The role `driver`: what the legacy and V1 trainers share."""

import time
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any

from rlvitals.integrations.seams import Notes, own_scalars
from rlvitals.integrations.verl.correction import correction_stats
from rlvitals.integrations.verl.hooks import Call, around, recorder
from rlvitals.integrations.verl.launch import TICKET, Ticket
from rlvitals.integrations.verl.rollouts import (
    ESTIMATORS,
    Rollouts,
    estimate,
    length_stats,
    reward_stats,
)
from rlvitals.reporting.identity import setting
from rlvitals.reporting.reporter import Reporter
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats

current: "Driver | None" = None
"""The process's latest trainer. verl's free functions and its logger don't say whose they are."""

unwatched = Notes("verl")


def hook_trainer(module: ModuleType, trainer: Any) -> None:
    around(trainer, "__init__", "config", hook=_init)
    around(trainer, "fit", hook=_fit)
    around(module, "agg_loss", "loss_mat", "loss_mask", hook=_entropy)


def hook_correction(module: ModuleType) -> None:
    name = "compute_rollout_correction_and_rejection_mask"
    around(module, name, "old_log_prob", "rollout_log_prob", "response_mask", hook=_correct)


def hook_tracking(module: ModuleType) -> None:
    around(getattr(module, "Tracking", module), "log", "data", "step", hook=_log)


def of(trainer: Any) -> "Driver | None":
    if current and current.trainer is trainer:
        return current
    unwatched.absent("anything", f"{type(trainer).__name__} skips the set-up of verl's trainers.")
    return None


def _init(call: Call) -> None:
    global current
    call()
    if current:
        current.reporter.close()
    current = Driver(call["self"], call["config"])


def _fit(call: Call) -> Any:
    global current
    if not (driver := of(call["self"])):
        return call()
    try:
        with driver.reporter:
            return call()
    finally:
        current = None


def _entropy(call: Call) -> Any:
    """The trainers' only use of `agg_loss` is for the entropy of the old policy."""
    if current:
        current.entropy = call
    return call()


def _correct(call: Call) -> Any:
    result = recorder("correction")(call)
    if current:
        current.correction = call
    return result


def _log(call: Call) -> Any:
    if current:
        current.log_scalars(call["data"], call["step"])
    return call()


class Driver:
    def __init__(self, trainer: Any, config: Any) -> None:
        if str(name := config.algorithm.adv_estimator).startswith("rlvitals") and (
            name not in ESTIMATORS
        ):
            raise ValueError(f"adv_estimator is {name!r}. Choose one of {', '.join(ESTIMATORS)}.")
        self.trainer = trainer
        self._config = config
        # The workers keep this one, although bypass mode later rewrites the driver's.
        self._loss_mode = config.actor_rollout_ref.actor.policy_loss.loss_mode
        names = config.trainer.project_name, config.trainer.experiment_name
        self._run = setting("RUN") or "/".join(map(str, names))
        self._attempt = _attempt()
        self.reporter = Reporter(
            self._run, role="driver", rank=0, world_size=1, attempt=self._attempt
        )
        self.notes = Notes(self._run)
        self.entropy: Call | None = None
        self.correction: Call | None = None
        self.rollouts: Callable[[], Rollouts] | None = None
        self._trained: int | None = None

    def advantages(self, call: Call, read: Callable[[], Rollouts]) -> Any:
        """Run a call that computes a batch's advantages, and report that batch."""
        # Where training depends on the flags, failing to read them must stop it.
        rollouts = read() if call["adv_estimator"] in ESTIMATORS else None
        with self.notes.harmless("measuring rollouts"):
            self._report(call["data"].batch, rollouts or read())
        self.entropy = self.correction = None
        return estimate(call, rollouts, self.notes) if rollouts else call()

    def update_actor(self, call: Call, extras: MutableMapping[str, Any], ends_step: bool) -> Any:
        """Run a call that sends a batch to the actor, with a ticket among its `extras`."""
        with self.notes.harmless("telling the workers the step"):
            step = int(self.trainer.global_steps)
            extras[TICKET] = Ticket(
                run=self._run,
                attempt=self._attempt,
                step=step,
                ends_step=ends_step,
                ends_run=ends_step and step >= self.trainer.total_training_steps,
            )
        try:
            return call()
        finally:
            extras.pop(TICKET, None)

    def log_scalars(self, logged: Any, step: int) -> None:
        with self.notes.harmless("copying verl's scalars"):
            self.reporter.log(step, own_scalars("verl", logged))
            # After a resume verl validates at the checkpoint's step. Ending that step would
            # supersede what the earlier launch trained in it.
            if step == self._trained:
                self.reporter.end_step(step)

    def _report(self, batch: Any, rollouts: Rollouts) -> None:
        step = self._trained = self.trainer.global_steps
        tokens = self._mismatch(batch) + self._old_entropy()
        self.reporter.log(step, tokens.label({"data_source": rollouts.sources}))
        scores = batch["token_level_scores"]
        self.reporter.log(step, reward_stats(scores, rollouts, self._config, self.notes))
        limit = self._config.actor_rollout_ref.rollout.response_length
        self.reporter.log(step, length_stats(rollouts, limit))

    def _mismatch(self, batch: Any) -> Stats:
        if self.correction:
            return correction_stats(self.correction)
        both = "k3 and rejection_fraction"
        if "rollout_log_probs" not in batch:
            self.notes.absent(both, "set actor_rollout_ref.rollout.calculate_log_probs=True.")
        elif not (rule := self._config.algorithm.get("rollout_correction")):
            self.notes.absent("rejection_fraction", "algorithm.rollout_correction is not set.")
            logps = batch["old_log_probs"], batch["rollout_log_probs"]
            return mismatch_stats(*logps, batch["response_mask"])
        elif not rule.get("bypass_mode"):
            self.notes.absent(both, "this trainer does not call verl's rollout correction.")
        elif self._loss_mode != "bypass_mode":
            self.notes.absent(
                both,
                "in bypass mode only the loss corrects, and this one doesn't. Read policy_k3 for "
                "k3, or change training with policy_loss.loss_mode=bypass_mode and "
                "policy_loss.rollout_correction, under actor_rollout_ref.actor.",
            )
        return Stats()

    def _old_entropy(self) -> Stats:
        actor = self._config.actor_rollout_ref.actor
        if actor.calculate_entropy or actor.entropy_coeff:  # Then the workers report it.
            return Stats()
        if self.entropy:
            return measure({"entropy": self.entropy["loss_mat"]}, self.entropy["loss_mask"])
        self.notes.absent("entropy", "set actor_rollout_ref.actor.calculate_entropy=True.")
        return Stats()


def _attempt() -> int:
    text = setting("ATTEMPT") or str(int(time.time()))
    if not text.isdecimal():
        raise ValueError(f"RLVITALS_ATTEMPT is {text!r}. Give a whole number, or unset it.")
    return int(text)

"""The part of the AReaL integration that runs beside its `PPOTrainer`."""

import functools

import torch.distributed as dist

from rlvitals import dialects
from rlvitals.integrations.areal.seams import AREAL, check_seams
from rlvitals.integrations.areal.worker import WorkerOptions, watch_engine, watched_class
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import HookRun, HookWarnings, PatchedCall, Patcher, must_succeed
from rlvitals.integrations.training import TrainingReporter, closing_on_error
from rlvitals.reporting import identity


def watch(run: str | None = None, url: str | None = None) -> None:
    """Watch the `PPOTrainer` that this process makes next, and its workers.

    Args:
        run: By default `RLVITALS_RUN`, or else the config's `<experiment_name>/<trial_name>`.
        url: The sidecar, as the workers can reach it. By default `RLVITALS_URL`.
    """
    if identity.enabled_by_environment():
        driver = _driver()
        driver.run = run or driver.run or identity.setting("RUN")
        driver.url = url or driver.url or identity.setting("URL")


class ArealDriver:
    """Hooks the actor wherever it runs, and reports AReaL's own scalars as the role `driver`."""

    def __init__(self) -> None:
        self.run: str | None = None
        self.url: str | None = None
        self._reporter: TrainingReporter | None = None

        check_seams()
        module = AREAL.module("areal.trainer.rl_trainer")
        trainer, logger = AREAL.require(module, "PPOTrainer"), AREAL.require(module, "StatsLogger")
        AREAL.require(trainer, "_create_train_engine", "actor_config", caller=(trainer, "__init__"))
        patcher = Patcher(AREAL, HookWarnings("areal"))
        patcher.hook(logger, "commit", self._copy_scalars, "global_step", "data")
        patcher.hook(trainer, "_create_train_engine", self._watch_actor)
        patcher.hook(trainer, "__init__", self._report_failed_load)
        patcher.hook(trainer, "train", self._follow_training)

    def _report_failed_load(self, call: PatchedCall) -> HookRun:
        if self._reporter:  # An earlier trainer's, which this one's failure must not end.
            self._reporter.close()
        return closing_on_error(lambda: self._reporter)

    def _follow_training(self, call: PatchedCall) -> HookRun | None:
        return self._reporter.follow_training() if self._reporter else None

    def _watch_actor(self, call: PatchedCall) -> HookRun:
        yield
        engine, config = call.result, call["self"].config
        if call["actor_config"] is not config.actor:  # A reference model or a teacher.
            return
        run = self.run or f"{config.experiment_name}/{config.trial_name}"
        limits = config.gconfig
        options = WorkerOptions(run, self.url, limits.max_new_tokens, limits.max_tokens)
        is_controller = hasattr(engine, "train_engine")
        with must_succeed():
            if is_controller:
                engine.train_engine = watched_class(engine.train_engine, options)
            else:
                watch_engine(engine, options)
            reports = is_controller or dist.get_rank() == 0
            self._reporter = TrainingReporter(
                run, self.url, role="driver", rank=0, world_size=1, enabled=reports, config=config
            )

    def _copy_scalars(self, call: PatchedCall) -> None:
        if not self._reporter:
            return
        step, data = call["global_step"], call["data"]
        for logged in [data] if isinstance(data, dict) else data:
            log = read_log("areal", dialects.AREAL, logged)
            training = {name: value for name, value in log.own.items() if _is_training(name)}
            self._reporter.log(step, training | log.copies)
            self._reporter.log_evaluation(step, log.evaluation)
        self._reporter.end_step(step)


@functools.cache
def _driver() -> ArealDriver:
    """A process has one, because it patches AReaL's classes."""
    return ArealDriver()


def _is_training(name: str) -> bool:
    return not name.startswith("areal/eval-rollout/") and not name.endswith("__count")

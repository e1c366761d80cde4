"""Watch AReaL: call `watch()` before making the `PPOTrainer`."""

from importlib import import_module
from typing import Any

from rlvitals.integrations import areal_worker, seams
from rlvitals.integrations.areal_worker import AREAL, Settings
from rlvitals.integrations.taps import Call, Function, around, uses
from rlvitals.reporting import identity
from rlvitals.reporting.reporter import Reporter

__all__ = ["watch"]

_watcher: "_Watcher | None" = None


def watch(run: str | None = None, url: str | None = None) -> None:
    """Watch the `PPOTrainer` that this process makes next, and its workers.

    Args:
        run: By default `RLVITALS_RUN`, or else the config's `<experiment_name>/<trial_name>`.
        url: The sidecar, as the workers can reach it. By default `RLVITALS_URL`.
    """
    global _watcher
    if not identity.enabled_by_environment():
        return
    _watcher = _watcher or _Watcher()
    _watcher.run = run or _watcher.run or identity.setting("RUN")
    _watcher.url = url or _watcher.url or identity.setting("URL")


class _Watcher:
    """Hooks the actor wherever it runs, and reports AReaL's own scalars as the role `driver`."""

    def __init__(self) -> None:
        self.run: str | None = None
        self.url: str | None = None
        self._reporter: Reporter | None = None
        self._notes = seams.Notes("")

        areal_worker.check_seams()
        module = import_module("areal.trainer.rl_trainer")
        trainer, logger = module.PPOTrainer, getattr(module, "StatsLogger", module)
        seams.require(*AREAL, trainer, "_create_train_engine", "actor_config")
        seams.require(*AREAL, logger, "commit", "global_step", "data")
        if not uses(trainer.__init__, "_create_train_engine"):
            raise seams.moved(*AREAL, "PPOTrainer does not call _create_train_engine")
        around(trainer, "_create_train_engine", self._create)
        around(logger, "commit", self._commit)

    def _create(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        engine = original(*args, **kwargs)
        given = Call(original, args, kwargs, engine).arguments
        config = given["self"].config
        if given["actor_config"] is not config.actor:  # A reference model or a teacher.
            return engine
        run = self.run or f"{config.experiment_name}/{config.trial_name}"
        settings = Settings(run, self.url, config.gconfig.max_new_tokens, config.gconfig.max_tokens)
        controller = hasattr(engine, "train_engine")
        if controller:
            engine.train_engine = areal_worker.watched_class(engine.train_engine, settings)
        else:
            areal_worker.watch_engine(engine, settings)
        if self._reporter:
            self._reporter.close()
        self._notes = seams.Notes(run)
        first = controller or import_module("torch.distributed").get_rank() == 0
        self._reporter = Reporter(run, self.url, role="driver", rank=0, world_size=1, enabled=first)
        return engine

    def _commit(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._notes.harmless("copying AReaL's own scalars"):
            given = Call(original, args, kwargs, None).arguments
            step, data = given["global_step"], given["data"]
            if self._reporter:
                for logged in [data] if isinstance(data, dict) else data:
                    training = {k: v for k, v in logged.items() if _is_training(k)}
                    self._reporter.log(step, seams.own_scalars("areal", training))
                self._reporter.end_step(step)
        return original(*args, **kwargs)


def _is_training(name: str) -> bool:
    return not name.startswith("eval-rollout/") and not name.endswith("__count")

"""Hook each of verl's modules when verl itself imports it.

Importing them here would load trainers and engines into every process that touches verl, such as
the samplers. Waiting also lets a moved seam raise outside verl's `try` around its plugins.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from rlvitals.integrations.verl import asynchronous, driver, launch, legacy, origins, v1, worker
from rlvitals.integrations.verl.seams import VERL

_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "verl.experimental.agent_loop.agent_loop": origins.hook_agent_loop,
    "verl.experimental.fully_async_policy.fully_async_trainer": asynchronous.hook_fully_async,
    "verl.experimental.one_step_off_policy.ray_trainer": asynchronous.hook_one_step_off,
    "verl.experimental.separation.ray_trainer": driver.hook_entropy,
    "verl.trainer.distillation.losses": worker.hook_distillation,
    "verl.trainer.ppo.core_algos": worker.hook_algorithms,
    "verl.trainer.ppo.ray_trainer": legacy.hook,
    "verl.trainer.ppo.rollout_corr_helper": driver.hook_correction,
    "verl.trainer.ppo.v1.trainer_base": v1.hook,
    "verl.utils.tracking": driver.hook_tracking,
    "verl.workers.engine_workers": worker.hook_worker,
    "verl.workers.rollout.llm_server": origins.hook_client,
    "verl.workers.utils.losses": worker.hook_losses,
}


def install() -> None:
    if any(isinstance(finder, _HookOnImport) for finder in sys.meta_path):
        return
    for name, hook in _HOOKS.items():
        if name in sys.modules:
            hook(sys.modules[name])
        # verl may drop what is experimental. The driver warns of whatever it then misses.
        elif not (name.startswith("verl.experimental.") or _exists(name)):
            raise VERL.unsupported(f"the module {name} is not there")
    launch.hook(importlib.import_module("ray"))
    sys.meta_path.insert(0, _HookOnImport())


def _exists(name: str) -> bool:
    """Look for a module of verl without importing the packages above it."""
    _, *packages, module = name.split(".")
    folders = [str(Path(root, *packages)) for root in sys.modules["verl"].__path__]
    return PathFinder.find_spec(module, folders) is not None


class _HookOnImport(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _HOOKS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            _HOOKS[name](module)

        # `PathFinder` made this loader for this module alone.
        spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

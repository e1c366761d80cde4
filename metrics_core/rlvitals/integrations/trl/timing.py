"""Time the phases of a step. TRL's own profiler writes only to W&B and its like, from one rank."""

from functools import partial
from typing import Any

from rlvitals.integrations.patching import HookRun, PatchedCall, Patcher
from rlvitals.reporting.reporter import Reporter

# Each method's phase. These nest, and a timer leaves out the time of those inside it. So `logprobs`
# is what remains of making a batch, and `update` what remains of a training step.
_PHASES = {
    "training_step": "update",
    "_generate_and_score_completions": "logprobs",
    "_generate": "generate",
    "_calculate_rewards": "reward",
    "_move_model_to_vllm": "sync_weights",
    "_save_checkpoint": "save",
    # ms-swift's.
    "_generate_completions": "generate",
    "_compute_rewards_per_func": "reward",
}


class PhaseHooks:
    """Saving and evaluating come after a step has ended, so they count towards the next one."""

    def __init__(self, trainer: Any, reporter: Reporter) -> None:
        self._trainer, self._reporter = trainer, reporter
        self._is_training = self._is_evaluating = False

    def install(self, patcher: Patcher) -> bool:
        """Return whether this trainer's phases can be told apart."""
        trainer = self._trainer
        found = {name: phase for name, phase in _PHASES.items() if hasattr(trainer, name)}
        if "generate" not in found.values():
            return False  # As in `PPOTrainer`. Generation would pass for a part of another phase.
        for name, phase in found.items():
            patcher.hook(trainer, name, partial(self._time, phase))
        if hasattr(sampler := getattr(trainer, "vllm_generation", None), "sync_weights"):
            patcher.hook(sampler, "sync_weights", partial(self._time, "sync_weights"))
        patcher.hook(trainer, "evaluate", self._time_evaluation)
        patcher.hook(trainer, "train", self._follow_training)
        return True

    def _time(self, phase: str, call: PatchedCall) -> HookRun:
        if self._is_training and not self._is_evaluating:
            with self._reporter.timer(self._trainer.state.global_step + 1, phase):
                yield

    def _time_evaluation(self, call: PatchedCall) -> HookRun:
        """What an evaluation generates and scores is all a part of it."""
        if self._is_training and not self._is_evaluating:
            with self._reporter.timer(self._trainer.state.global_step + 1, "evaluate"):
                self._is_evaluating = True
                try:
                    yield
                finally:
                    self._is_evaluating = False

    def _follow_training(self, call: PatchedCall) -> HookRun:
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False
            # The last save belongs to a step that never comes, and must not open it.
            self._reporter._reset_timers()

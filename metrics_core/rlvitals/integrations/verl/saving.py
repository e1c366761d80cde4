"""Record verl's checkpoints, and have it save or stop on an alert.

The driver decides alone, so no collective is needed. It changes verl's own settings for the next
step, and verl then saves where it always does, while the samplers have released their memory.
"""

from pathlib import Path
from typing import Any

from rlvitals.integrations.patching import HookRun
from rlvitals.reporting.guard import Guard
from rlvitals.reporting.reporter import Reporter

_LIMITS = "max_actor_ckpt_to_keep", "max_critic_ckpt_to_keep"
_KEEP_ONE = "remove_previous_ckpt_in_save"  # Deprecated. It overrides both limits with 1.


class _DriverGuard(Guard):
    def _highest(self, proposal: int) -> int:
        return proposal


class VerlSaving:
    """Follows one trainer's saves. `action` is "save", "stop", or None to only record them."""

    def __init__(self, trainer: Any, settings: Any, reporter: Reporter, action: str | None) -> None:
        """`settings` is the section `trainer` of verl's config."""
        self._trainer, self._settings, self._reporter = trainer, settings, reporter
        self._guard = _DriverGuard(reporter, action) if action else None
        self._kept: list[str] = []
        # The user's own settings, while the guard's are in their place.
        self._own_frequency: int | None = None
        self._own_last_step: int | None = None

    def follow_fit(self, fit: HookRun) -> HookRun:
        """Around another hook of `fit`. A later `fit` runs to the end that the user chose."""
        try:
            yield from fit
        finally:
            self._restore_frequency()
            if self._own_last_step is not None:
                self._trainer.total_training_steps, self._own_last_step = self._own_last_step, None

    def after_step(self, step: int) -> None:
        self._restore_frequency()
        if not self._guard or step >= self._trainer.total_training_steps:
            return
        if (verdict := self._guard.check()) == "continue":
            return
        self._make_room()
        self._own_frequency, self._settings.save_freq = self._settings.save_freq, 1
        if verdict == "stop":
            self._own_last_step = self._trainer.total_training_steps
            self._trainer.total_training_steps = step + 1

    def after_save(self, step: int) -> None:
        folder = self._settings.default_local_dir
        path = str(Path(folder, f"global_step_{step}").absolute())
        self._reporter.checkpoint(step, path)
        # The workers do the deleting, on disks that the driver may not see.
        self._kept = [*(each for each in self._kept if each != path), path]
        names = _LIMITS if self._trainer.use_critic else _LIMITS[:1]
        limit = min(self._limit(name) or len(self._kept) for name in names)
        while len(self._kept) > limit:
            self._reporter._note_checkpoint(step, self._kept.pop(0), deleted=True)

    def _limit(self, name: str) -> int:
        """0 means that all are kept."""
        return 1 if self._settings.get(_KEEP_ONE) else max(self._settings.get(name) or 0, 0)

    def _make_room(self) -> None:
        """Keep one more checkpoint from now on, so that the guard's never displaces another."""
        for name in _LIMITS:
            if limit := self._limit(name):
                self._settings[name] = limit + 1
        if self._settings.get(_KEEP_ONE):
            self._settings[_KEEP_ONE] = False

    def _restore_frequency(self) -> None:
        if self._own_frequency is not None:
            self._settings.save_freq, self._own_frequency = self._own_frequency, None

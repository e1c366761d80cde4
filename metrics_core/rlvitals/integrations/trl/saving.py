"""Record a TRL trainer's checkpoints, and have it save or stop on an alert."""

import functools
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from rlvitals.integrations.on_alert import every_rank_has_a_guard
from rlvitals.integrations.patching import HookWarnings
from rlvitals.reporting.guard import Guard
from rlvitals.reporting.reporter import Reporter


class _StopPpo(BaseException):
    """Leaves the loop of `PPOTrainer`, which ignores `should_training_stop`."""


class SavingCallback(TrainerCallback):  # type: ignore[misc]
    """It only sets the trainer's own flags, so a guard's checkpoint is like any other.

    Attributes:
        action: "save", "stop", or None to only record checkpoints.
    """

    def __init__(
        self, trainer: Any, reporter: Reporter, warnings: HookWarnings, action: str | None
    ) -> None:
        self.action = action
        self._trainer, self._reporter, self._warnings = trainer, reporter, warnings
        self._guard: Guard | None = None
        self._is_first_step = True
        self._is_stopping = self._stops_by_raising = False
        self._on_disk: set[Path] = set()
        self._own_limit: int | None = None

    def stop_by_raising(self) -> None:
        """For `PPOTrainer`. Its `train()` still returns as usual."""
        trainer, train = self._trainer, self._trainer.train
        self._stops_by_raising = True

        @functools.wraps(train)
        def stoppable(*args: Any, **kwargs: Any) -> Any:
            try:
                return train(*args, **kwargs)
            except _StopPpo:
                trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
                return None

        trainer.train = stoppable

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._guard, self._is_first_step, self._is_stopping = None, True, False
        self._note_deletions(args, state)
        if self.action and any(0 < state.global_step < _step_of(each) for each in self._on_disk):
            # The job has gone back to before the guard's checkpoint, which still takes up a place.
            self._make_room(args)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_first_step:  # Not earlier, because only a step makes the ranks keep pace.
            self._is_first_step, self._guard = False, self._make_guard()
        if self._guard is None or (verdict := self._guard.check()) == "continue":
            return
        self._make_room(args, beside=len(self._on_disk))
        self._is_stopping = verdict == "stop"
        control.should_training_stop |= self._is_stopping
        if args.save_strategy == "best" and control.should_evaluate:
            # After evaluating, the trainer would clear `should_save` unless this model is the best.
            self._trainer._save_checkpoint(self._trainer.model, None)
            self._trainer.callback_handler.on_save(args, state, control)
        else:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note_deletions(args, state)
        path = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
        if path in self._on_disk:
            self._reporter.checkpoint(state.global_step, path)
        if self._is_stopping and self._stops_by_raising:
            raise _StopPpo

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note_deletions(args, state)
        if self._own_limit:
            args.save_total_limit, self._own_limit = self._own_limit, None

    def _make_guard(self) -> Guard | None:
        if self.action is None:
            return None
        with self._warnings.catching("setting up on_alert"):
            # A rank that fails here must do so before the others have counted it.
            guard = Guard(self._reporter, self.action)
            if every_rank_has_a_guard():
                return guard
            self._warnings.warn(
                "on_alert",
                "won't save or stop on an alert, because only some ranks were told to. Call attach "
                "on every rank, with the same on_alert or RLVITALS_ON_ALERT.",
            )
        return None

    def _make_room(self, args: Any, beside: int = 0) -> None:
        """Keep one more checkpoint from now on, so that the guard's never displaces another.

        Args:
            beside: How many must stay, even if that is more than the limit.
        """
        if (limit := args.save_total_limit or 0) > 0:
            self._own_limit = self._own_limit or limit
            args.save_total_limit = max(limit, beside) + 1

    def _note_deletions(self, args: Any, state: Any) -> None:
        """An alert must not name a checkpoint that `save_total_limit` has removed."""
        if not args.should_save:
            return
        with self._warnings.catching("listing checkpoints"):
            before = self._on_disk
            self._on_disk = set(Path(args.output_dir).absolute().glob("checkpoint-*"))
            for path in before - self._on_disk:
                self._reporter._note_checkpoint(state.global_step, path, deleted=True)


def _step_of(checkpoint: Path) -> int:
    """0 for a folder that the trainer did not name, such as `checkpoint-final`."""
    number = checkpoint.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else 0

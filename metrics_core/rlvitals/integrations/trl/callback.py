"""Follow the trainer's steps, its log and its restarts."""

from collections.abc import Mapping
from typing import Any

from transformers import TrainerCallback

from rlvitals.integrations.own_log import own_scalars
from rlvitals.integrations.patching import HookWarnings
from rlvitals.reporting.reporter import Reporter
from rlvitals.stats import Stats


class RestartableReporter(Reporter):
    """A reporter that can start over, so that the one `attach` returned stays the one in use."""

    def __init__(self, run: str, url: str | None) -> None:
        super().__init__(run, url)
        self._target = run, url
        self.latest_step = 0

    def point_at(self, run: str, url: str | None) -> None:
        """Report to `run` at `url` from now on, also if this reporter was closed."""
        if run != self._target[0]:
            self._reopen(run, url, None)
        elif url not in (None, self._target[1]) or not self._accepting:
            self.start_over(url)

    def start_over(self, url: str | None = None) -> None:
        """Begin the next attempt, on which all ranks agree because each adds one."""
        if self._pipeline:
            attempt = self._pipeline.identity.attempt + 1
            self._reopen(self._target[0], url or self._target[1], attempt)

    def _reopen(self, run: str, url: str | None, attempt: int | None) -> None:
        self.close()
        super().__init__(run, url, attempt=attempt)
        self._target = run, url
        self.latest_step = 0


class StepCallback(TrainerCallback):  # type: ignore[misc]
    """Knows which step is under way, and ends it once TRL's own scalars for it have come."""

    def __init__(self, trainer: Any, run: str, url: str | None) -> None:
        self._trainer = trainer
        self.reporter = RestartableReporter(run, url)
        self.warnings = HookWarnings(run)
        self._open_step: int | None = None

    def log(self, stats: Stats, slice: Mapping[str, Any] | None = None) -> None:
        """Add to the step under way, under the number that TRL will log it with."""
        self._open_step = self.reporter.latest_step = self._trainer.state.global_step + 1
        self.reporter.log(self._open_step, stats, slice)

    def absent(self, metrics: str, reason: str) -> None:
        """Explain, on the first rank only, what TRL can't supply."""
        if self._trainer.accelerator.is_main_process:
            self.warnings.absent(metrics, reason)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._open_step = None
        with self.warnings.catching("starting a new attempt"):
            # A second `train()` redoes steps, which must replace the first ones, not add to them.
            if state.global_step < self.reporter.latest_step:
                self.reporter.start_over()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self.warnings.catching("ending a step"):
            if self.reporter.latest_step < state.global_step:
                message = "a step went by unseen. Does other code replace TRL's?"
                self.warnings.warn("bypassed", message)
            if not control.should_log:  # Otherwise TRL's scalars are about to come.
                self._end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        with self.warnings.catching("reading TRL's log"):
            if state.is_world_process_zero:  # TRL has averaged them over the ranks already.
                self.reporter.log(state.global_step, own_scalars("trl", logs or {}))
            if self._open_step == state.global_step:
                self._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def _end_step(self) -> None:
        # Ending a step that this launch did not train would supersede an earlier launch's.
        if self._open_step is not None:
            self.reporter.end_step(self._open_step)
            self._open_step = None

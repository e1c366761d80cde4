"""Follow the trainer's steps, its log and its restarts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from rlvitals.integrations.seams import Notes, own_scalars
from rlvitals.reporting.reporter import Reporter
from rlvitals.stats import Stats


class TrainerReporter(Reporter):
    """A reporter that can start over, so that the one `attach` returned stays the one in use."""

    def __init__(self, run: str, url: str | None) -> None:
        super().__init__(run, url)
        self._target = run, url
        self.latest_step = 0

    def point_at(self, run: str, url: str | None) -> None:
        if run != self._target[0]:
            self._become(run, url, None)
        elif url not in (None, self._target[1]) or not self._accepting:
            self.start_over(url)

    def start_over(self, url: str | None = None) -> None:
        """Begin the next attempt, on which all ranks agree because each adds one."""
        if self._pipeline:
            attempt = self._pipeline.identity.attempt + 1
            self._become(self._target[0], url or self._target[1], attempt)

    def _become(self, run: str, url: str | None, attempt: int | None) -> None:
        self.close()
        super().__init__(run, url, attempt=attempt)
        self._target = run, url
        self.latest_step = 0


class Steps(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, run: str, url: str | None) -> None:
        self.trainer = trainer
        self.reporter = TrainerReporter(run, url)
        self.notes = Notes(run)
        self._open: int | None = None

    @contextmanager
    def reading(self, method: str) -> Iterator[None]:
        """Where our code looks at the trainer's tensors. It builds no graph and never raises."""
        with self.notes.harmless(f"reading TRL's {method}"), torch.no_grad():
            yield

    def log(self, stats: Stats, slice: Mapping[str, Any] | None = None) -> None:
        """Add to the step under way, under the number that TRL will log it with."""
        self._open = self.reporter.latest_step = self.trainer.state.global_step + 1
        self.reporter.log(self._open, stats, slice)

    def absent(self, metrics: str, why: str) -> None:
        if self.trainer.accelerator.is_main_process:
            self.notes.absent(metrics, why)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._open = None
        # A second `train()` redoes steps, which must replace the first ones and not add to them.
        if state.global_step < self.reporter.latest_step:
            with self.notes.harmless("starting a new attempt"):
                self.reporter.start_over()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.reporter.latest_step < state.global_step:
            self.notes.warn("bypassed", "a step went by unseen. Does other code replace TRL's?")
        if not control.should_log:  # Otherwise TRL's scalars are about to come.
            self._end()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero:  # TRL has averaged them over the ranks already.
            with self.notes.harmless("reading TRL's log"):
                self.reporter.log(state.global_step, own_scalars("trl", logs or {}))
        if self._open == state.global_step:
            self._end()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def _end(self) -> None:
        # Ending a step that this launch did not train would supersede an earlier launch's.
        if self._open is not None:
            self.reporter.end_step(self._open)
            self._open = None

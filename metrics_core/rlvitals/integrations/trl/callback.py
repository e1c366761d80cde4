"""Follow the trainer's steps and its log."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import TrainerCallback

from rlvitals import catalog
from rlvitals.dialects import Dialect
from rlvitals.integrations.own_log import read_log
from rlvitals.integrations.patching import HookWarnings
from rlvitals.integrations.training import TrainingReporter
from rlvitals.integrations.trl.settings import trainer_config
from rlvitals.phases import SECONDS_PREFIX
from rlvitals.reporting.records import LoggedAverages
from rlvitals.rollouts import Rollouts
from rlvitals.stats import Stats

_OF_OPTIMIZER = {"grad_norm", "lr"}
_OF_SAMPLING = ("reward", "response_length", "truncated_fraction", "zero_advantage_fraction")


class AttachedReporter(TrainingReporter):
    """A reporter that can be moved, so that the one `attach` returned stays the one in use."""

    def __init__(self, run: str, url: str | None, text: bool | None, tokenizer: Any) -> None:
        super().__init__(run, url, text=text, decode=tokenizer)
        self._target, self._tokenizer = (run, url, text), tokenizer

    def point_at(self, run: str, url: str | None, text: bool | None) -> None:
        """Report to `run` at `url` from now on, also if this reporter was closed.

        `url` and `text` keep their values for the same run. Text that was turned off stays off.
        """
        if run == self._target[0]:
            url = url or self._target[1]
        if text is None and (run == self._target[0] or not self._target[2]):
            text = self._target[2]
        if (run, url, text) != self._target or not (self._member and self._member.is_open):
            self.close()
            super().__init__(run, url, text=text, decode=self._tokenizer)
            self._target = run, url, text


class StepCallback(TrainerCallback):  # type: ignore[misc]
    """Knows which step is under way, and ends it once the trainer's own scalars for it have come.

    Attributes:
        columns: The data set's columns to slice by.
        pools_rewards: Whether hooks report rewards and lengths. If not, they come from the log.
        pools_tokens: Likewise, for the metrics of the loss.
        times_phases: Likewise, for a step's time.
    """

    def __init__(
        self, trainer: Any, dialect: Dialect, run: str, url: str | None, text: bool | None
    ) -> None:
        self._trainer, self._dialect = trainer, dialect
        self.columns: tuple[str, ...] = ()
        self.pools_rewards = self.pools_tokens = self.times_phases = False
        self.reporter = AttachedReporter(run, url, text, trainer.processing_class)
        self.warnings = HookWarnings(run)
        self._open_step: int | None = None
        self._latest_step = 0

    def log(self, stats: Stats | Rollouts, slice: Mapping[str, Any] | None = None) -> None:
        """Add to the step under way, under the number that TRL will log it with."""
        self._open_step = self._latest_step = self._trainer.state.global_step + 1
        self.reporter.log(self._open_step, stats, slice)

    def absent(self, metrics: str, reason: str) -> None:
        """Explain, on the first rank only, what TRL can't supply."""
        if self._trainer.accelerator.is_main_process:
            self.warnings.absent(metrics, reason)

    def record_config(self, tags: Iterable[str] = ()) -> None:
        config = None
        with self.warnings.catching("reading the trainer's config"):
            config = trainer_config(self._trainer)
        self.reporter.use_config(config, tags)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._open_step, self._latest_step = None, 0
        self.record_config()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self.warnings.catching("ending a step"):
            if not self.pools_tokens:  # The step needs every rank's end, even if it logs nothing.
                self._open_step = state.global_step
            elif self._latest_step < state.global_step:
                message = "a step went by unseen. Does other code replace TRL's?"
                self.warnings.warn("bypassed", message)
            if not control.should_log:  # Otherwise TRL's scalars are about to come.
                self._end_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        with self.warnings.catching("reading TRL's log"):
            if state.is_world_process_zero:  # TRL has averaged them over the ranks already.
                self._copy_log(state.global_step, logs or {})
            if self._open_step == state.global_step:
                self._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_step()

    def _copy_log(self, step: int, logged: Mapping[str, Any]) -> None:
        log = read_log("trl", self._dialect, logged)
        optimizer = {name: log.equivalents[name] for name in _OF_OPTIMIZER & log.equivalents.keys()}
        self.reporter.log(step, log.own | optimizer)
        if averages := {n: value for n, value in log.equivalents.items() if self._is_missing(n)}:
            self.reporter.log(step, LoggedAverages(averages))
        self.reporter.log_evaluation(step, log.evaluation)

    def _is_missing(self, metric: str) -> bool:
        """Whether only the log has the metric. Otherwise its figure must not join the hooks'."""
        if metric.startswith(SECONDS_PREFIX):
            return not self.times_phases
        if metric in _OF_SAMPLING or metric.startswith(catalog.COMPONENT_PREFIX):
            return not self.pools_rewards
        return not self.pools_tokens and metric not in _OF_OPTIMIZER

    def _end_step(self) -> None:
        # Ending a step that this launch did not train would supersede an earlier launch's.
        if self._open_step is not None:
            self.reporter.end_step(self._open_step)
            self._open_step = None

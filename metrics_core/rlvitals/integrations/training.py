"""A reporter that begins and ends with a trainer's loop, in a process that may outlive it."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlvitals.catalog import EVAL_ROLE
from rlvitals.integrations.patching import HookRun
from rlvitals.reporting.identity import DefaultAttempt
from rlvitals.reporting.records import LoggedAverages
from rlvitals.reporting.reporter import Reporter
from rlvitals.rollouts.pieces import PieceDecoder


class TrainingReporter(Reporter):
    """It stays open between one `train()` and the next, while the run shows as ended."""

    _evaluations: Reporter | None = None
    """Reports the role `eval`, from the first evaluation until this reporter rests or closes."""
    _is_evaluating = False

    def use_tokenizer(self, tokenizer: Any) -> None:
        """As `decode=`, for a trainer that loads its tokenizer after the reporter is made."""
        if self._enabled and self._text and tokenizer is not None:
            self._decoder = PieceDecoder(tokenizer)

    def use_config(self, config: Any, tags: Iterable[str] = ()) -> None:
        """As `config=` and `tags=`, for a trainer whose settings may change before it trains."""
        self._record_config(config, tags)

    def log_evaluation(self, step: int, values: Mapping[str, Any]) -> None:
        """Report an evaluation in the role `eval`. Only one process may call this."""
        member = self._member
        if not (values and member and member.is_open):
            return
        if self._evaluations is None:
            sender, destination = member.sender.identity, member.sender.destination
            self._evaluations = Reporter(
                sender.run,
                destination.url,
                role=EVAL_ROLE,
                rank=0,
                world_size=1,
                attempt=DefaultAttempt(sender.attempt)
                if sender.default_attempt
                else sender.attempt,
                token=destination.token,
                spool_dir=destination.spool_root,
            )
        self._evaluations.log(step, LoggedAverages(values))
        self._evaluations.end_step(step)

    def flush(self, timeout: float | None = 10.0) -> bool:
        began = time.monotonic()
        stored = super().flush(timeout)
        if self._evaluations is None:
            return stored
        left = None if timeout is None else max(0.0, began + timeout - time.monotonic())
        return self._evaluations.flush(left) and stored

    def _close(self, error: BaseException | None) -> None:
        self._end_evaluations()
        super()._close(error)

    def _end_evaluations(self) -> None:
        """An open role would keep the run `running`. The trainer's role reports any exception."""
        evaluations, self._evaluations = self._evaluations, None
        if evaluations:
            evaluations._close(None)

    def follow_training(self) -> HookRun:
        """A hook around `train()`. The run ends as `train()` does, even if the caller goes on."""
        member = self._member
        if not (member and member.is_open):
            return
        self._end_evaluations()  # A later `train()` has a new attempt.
        member.sender.begin_training(member)
        failure = None
        try:
            yield
        except BaseException as error:
            failure = member.failure(error)
            raise
        finally:
            self._end_evaluations()
            if member.is_open:
                member.sender.end_training(member, failure)

    def follow_evaluation(self) -> HookRun:
        """A hook around `evaluate()`. After training, what it logs leaves the run ended."""
        if self._is_evaluating:  # It calls itself for each of several data sets.
            return
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False
            if (member := self._member) and member.is_open and member.resting:
                self._end_evaluations()
                member.sender.end_training(member, None)


def closing_on_error(reporter: Callable[[], Reporter | None]) -> HookRun:
    """A hook that reports its function's exception, for a process that would survive it.

    Ray and RPC servers hand a worker's exception to their caller, so no exit hook ever sees it.
    `reporter` is asked only then, so it may make one.
    """
    try:
        yield
    except BaseException:
        if failed := reporter():
            failed.close()
        raise

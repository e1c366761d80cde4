"""A reporter that begins and ends with a trainer's loop, in a process that may outlive it."""

from collections.abc import Callable

from rlvitals.integrations.patching import HookRun
from rlvitals.reporting.reporter import Reporter


class TrainingReporter(Reporter):
    """It stays open between one `train()` and the next, while the run shows as ended."""

    def follow_training(self) -> HookRun:
        """A hook around `train()`. The run ends as `train()` does, even if the caller goes on."""
        member = self._member
        if not (member and member.is_open):
            return
        member.sender.begin_training(member)
        failure = None
        try:
            yield
        except BaseException as error:
            failure = member.failure(error)
            raise
        finally:
            if member.is_open:
                member.sender.end_training(member, failure)

    def follow_evaluation(self) -> HookRun:
        """A hook around `evaluate()`. After training, what it logs leaves the run ended."""
        try:
            yield
        finally:
            if (member := self._member) and member.is_open and member.resting:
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

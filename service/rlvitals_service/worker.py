"""Background jobs, each on its own thread so that a slow or dead one delays no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from rlvitals.http import Backoff
from rlvitals_service.errors import UnavailableError

_BACKLOG_PAUSE = (
    0.005  # Seconds between turns of a backlog, so that waiting pushes get the database.
)
_REST_PER_CPU_SECOND = 16
_LONGEST_REST = 0.5
_MAX_BACKOFF_INTERVALS = 16

logger = logging.getLogger(__name__)


class Status(Protocol):
    """How a task is doing. `error` is shown to users, so it holds no secret."""

    @property
    def error(self) -> str | None: ...

    @property
    def failures(self) -> int: ...


class Throttle:
    """Makes background work rest between turns while a request is waiting.

    All threads share one interpreter, so a backlog of alerts or exports would otherwise slow every
    push and read. While `is_needed` returns true, the work gets about a sixteenth of the time.
    """

    def __init__(self, is_needed: Callable[[], bool] = lambda: False) -> None:
        self._is_needed = is_needed
        self._rest_until = 0.0

    def rest_after(self, cpu_seconds: float) -> float:
        """How long to rest after a turn. Threads that share a throttle share its allowance."""
        now = time.monotonic()
        if not self._is_needed():
            return 0.0
        rest = min(_LONGEST_REST, _REST_PER_CPU_SECOND * cpu_seconds)
        self._rest_until = max(now, self._rest_until) + rest
        return self._rest_until - now


class Worker:
    """Calls `turn` again and again on a thread of its own.

    Args:
        turn: Does a short piece of work, and returns whether more is waiting. If it raises, that
            is logged and shown in `error`, and it is retried with back-off.
        interval: The seconds between turns while no work is waiting.
        finish: Runs once, after the last turn.
        throttle: Slows the turns of a backlog while requests are waiting.
    """

    def __init__(
        self,
        name: str,
        turn: Callable[[], bool],
        interval: float,
        finish: Callable[[], bool | None] | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        self.name = name
        self.error: str | None = None
        self.failures = 0
        self._turn = turn
        self._interval = interval
        self._finish = finish
        self._throttle = throttle or Throttle()
        self._stopping = threading.Event()
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Start the next turn without a pause. The back-off after an error still holds."""
        self._woken.set()

    def _run(self) -> None:
        backoff = Backoff(self._interval, _MAX_BACKOFF_INTERVALS * self._interval)
        while not self._stopping.is_set():
            began = time.thread_time()
            has_more = self._attempt(self._turn)
            if self.error:
                self._stopping.wait(backoff.next_delay())
                continue
            backoff.reset()
            pause = self._interval
            if has_more:
                pause = _BACKLOG_PAUSE + self._throttle.rest_after(time.thread_time() - began)
            self._woken.wait(pause)
            self._woken.clear()
        if self._finish:
            self._attempt(self._finish)

    def _attempt(self, work: Callable[[], bool | None]) -> bool:
        try:
            has_more = work()
        except Exception as error:
            if self.error is None:
                unexpected = not isinstance(error, UnavailableError)
                logger.error("%s failed, and will retry: %s", self.name, error, exc_info=unexpected)
            self.error = str(error) or type(error).__name__
            self.failures += 1
            return False
        if self.error is not None:
            logger.info("%s works again.", self.name)
        self.error = None
        return bool(has_more)


def stop(workers: Iterable[Worker], timeout: float) -> None:
    """Let the workers finish, together, and give up on any that hangs."""
    workers = list(workers)
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker._stopping.set()
        worker.wake()
    for worker in workers:
        worker._thread.join(max(0.0, deadline - time.monotonic()))
        if worker._thread.is_alive():
            logger.warning("%s did not finish in time. It catches up at next start.", worker.name)

"""Background jobs, each on its own thread so that a slow or dead one delays no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from rlvitals_service.errors import UnavailableError

_BREATHER = 0.005  # Between turns of a backlog, so that waiting pushes get the database.
_REST_FACTOR, _LONGEST_REST = 16, 0.5
_MAX_BACKOFF = 16  # Intervals.

logger = logging.getLogger(__name__)


class Status(Protocol):
    """How a task is doing. `error` is shown to users, so it holds no secret."""

    @property
    def error(self) -> str | None: ...

    @property
    def failures(self) -> int: ...


class Throttle:
    """Keeps a backlog to a small share of the interpreter while `is_needed`, as by a request."""

    def __init__(self, is_needed: Callable[[], bool] = bool) -> None:
        self._is_needed = is_needed
        self._free_at = 0.0

    def rest_after(self, cpu_seconds: float) -> float:
        """How long to rest now. Threads that share a throttle share its allowance."""
        now = time.monotonic()
        if not self._is_needed():
            return 0.0
        self._free_at = max(now, self._free_at) + min(_LONGEST_REST, _REST_FACTOR * cpu_seconds)
        return self._free_at - now


class Worker:
    """Calls `turn` again and again: soon if it returned true, else after `interval` seconds.

    A turn that raises is logged and retried with back-off. On stopping, `finish` runs last.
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
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _run(self) -> None:
        pause = backoff = 0.0
        while not self._stopping.wait(pause):
            began = time.thread_time()
            busy = self._attempt(self._turn)
            backoff = min(_MAX_BACKOFF, 2 * backoff or 1) if self.error else 0
            pause = _BREATHER if busy else self._interval * (backoff or 1)
            if busy:
                pause += self._throttle.rest_after(time.thread_time() - began)
        if self._finish:
            self._attempt(self._finish)

    def _attempt(self, work: Callable[[], bool | None]) -> bool:
        try:
            busy = work()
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
        return bool(busy)


def stop(workers: Iterable[Worker], timeout: float) -> None:
    """Let the workers finish, together, and give up on any that hangs."""
    workers = list(workers)
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker._stopping.set()
    for worker in workers:
        worker._thread.join(max(0.0, deadline - time.monotonic()))
        if worker._thread.is_alive():
            logger.warning("%s did not finish in time. It catches up at next start.", worker.name)

"""One run's export as a background job: its thread, its retries and its queued alerts."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from rlvitals.errors import SetupError
from rlvitals.http import Backoff
from rlvitals_service.exporters.wandb.run import RunExport
from rlvitals_service.notify.receiver import RunDeliveryError, WandbAlert
from rlvitals_service.worker import Throttle

AlertRequest = tuple[WandbAlert, Future[None]]
"""An alert to raise, and the future on which its sender waits."""

_POLL_SECONDS = 2.0  # How often a run is looked at although its log has not grown.

logger = logging.getLogger(__name__)


class ExportJob:
    """Runs one export's work on a thread that may hang, and backs off when it fails.

    Attributes:
        has_new_work: The run's log grew, or an alert was queued, since the thread last started.
        was_open: Whether the W&B run was already open when the thread last started.
        deadline: When to stop catching up, on the monotonic clock. It is set only at shutdown, or
            when another sidecar takes over.
    """

    def __init__(self, export: RunExport, throttle: Throttle) -> None:
        self._throttle = throttle
        self.export = export
        self._alerts: deque[AlertRequest] = deque()
        self.has_new_work = False
        self.was_open = False
        self.started_at = -math.inf
        self.deadline = math.inf
        self.error: str | None = None
        self.failures = 0
        self._backoff = Backoff(first=1.0, longest=60.0)
        self._resume_at = 0.0
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def is_done(self) -> bool:
        return not (self.is_running or self.has_new_work or self.error) and self.export.is_idle

    @property
    def is_due(self) -> bool:
        if self.is_running:
            return False
        return (self.has_new_work and not self.error) or time.monotonic() >= self._resume_at

    def queue_alert(self, alert: WandbAlert, done: Future[None]) -> None:
        """While the export fails, so does the alert, at once: its sender has other runs' too."""
        if self.error:
            self._refuse(done)
        else:
            self._alerts.append((alert, done))

    def start(self, work: Callable[[], None]) -> None:
        self.has_new_work, self.was_open = False, self.export.is_open
        self.started_at = time.monotonic()
        # Not an executor: its threads are joined at exit, so a hung call would block the exit.
        self._thread = threading.Thread(
            target=self._attempt, args=[work], name="wandb", daemon=True
        )
        self._thread.start()

    def catch_up(self) -> None:
        """Export the unread part of the run's log, and then raise the queued alerts."""
        more = True
        while more and time.monotonic() < self.deadline:
            began = time.thread_time()
            more = self.export.advance()
            rest_until = time.monotonic() + self._throttle.rest_after(time.thread_time() - began)
            while time.monotonic() < rest_until and self.deadline == math.inf:
                time.sleep(0.1)  # In pieces, so that stopping need not wait for it.
        while self._alerts:
            self._alert(*self._alerts.popleft())

    def _alert(self, alert: WandbAlert, done: Future[None]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                self.export.alert(alert)
            except RunDeliveryError as rejection:  # The export itself works.
                done.set_exception(rejection)
            except Exception as error:
                done.set_exception(error)
                raise
            else:
                done.set_result(None)

    def _refuse(self, done: Future[None]) -> None:
        if done.set_running_or_notify_cancel():
            done.set_exception(RunDeliveryError(f"has to wait for the export. {self.error}"))

    def close(self) -> None:
        """Catch up until the deadline, and finish the W&B run whatever happens."""
        try:
            self.catch_up()
        finally:
            self.export.checkpoint()

    def _attempt(self, work: Callable[[], None]) -> None:
        run = self.export.run
        try:
            work()
        except Exception as error:
            if self.error is None:
                logger.error("Exporting %r to W&B failed, and will be retried: %r", run, error)
            if isinstance(error, SetupError):
                self.error = f"Exporting {run!r} failed. {error}"
            else:  # The text of the SDK's errors may quote a secret.
                self.error = f"Exporting {run!r} failed with {type(error).__name__}. See the log."
            self.failures += 1
            while self._alerts:
                self._refuse(self._alerts.popleft()[1])
            delay = self._backoff.next_delay()
        else:
            if self.error is not None:
                logger.info("Exporting %r to W&B works again.", run)
            self.error, delay = None, _POLL_SECONDS
            self._backoff.reset()
        self._resume_at = time.monotonic() + delay

"""The W&B export: finding the runs with something to write, and giving each its own thread."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from rlvitals_service.exporters.wandb.progress import Plan
from rlvitals_service.exporters.wandb.run import PLAN_KEY, RunExport
from rlvitals_service.exporters.wandb.sdk import Notice, WandbClient
from rlvitals_service.settings import Settings
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.worker import Throttle

_SCAN = 1000
_MAX_OPENING = 8  # Runs without an open W&B run that are worked on at once.
_POLL_SECONDS = 2.0
_MAX_BACKOFF = 60.0
_ALERT_SECONDS = 30.0
_DRAIN_SECONDS = 10.0
_FINISH_SECONDS = 18.0

logger = logging.getLogger(__name__)

_Request = tuple[Notice, Future[None]]


class WandbExporter:
    """Exports every run to `settings.wandb_project`. Run `turn` and `finish` in a `Worker`.

    `turn` never waits for W&B, and does not raise for it, because the worker's back-off would
    hold up the runs that work. W&B's failures are in `error` and `failures`.
    """

    def __init__(
        self, database: Database, settings: Settings, throttle: Throttle | None = None
    ) -> None:
        self._throttle = throttle or Throttle()
        project = settings.wandb_project or ""
        self._client = WandbClient(project, settings.data_dir)
        self._follower = log.Follower(f"wandb:{project}")
        self._database = database
        self._settings = settings
        self._scanned: int | None = None
        self._jobs: dict[str, _Job] = {}
        self._past_failures = 0
        self._alerts: deque[_Request] = deque()
        self._finishing = False

    @property
    def error(self) -> str | None:
        """Why some run's latest attempt failed, if one did. It holds no secret."""
        return next((job.error for job in list(self._jobs.values()) if job.error), None)

    @property
    def failures(self) -> int:
        return self._past_failures + sum(job.failures for job in list(self._jobs.values()))

    def alert(self, notice: Notice) -> None:
        """From any thread, have a run's export raise an alert. Returns once W&B has it."""
        done: Future[None] = Future()
        self._alerts.append((notice, done))
        deadline = time.monotonic() + _ALERT_SECONDS
        while not wait([done], timeout=0.1).done:
            # One that has begun can't be cancelled, and ends by the SDK's own timeouts.
            if (self._finishing or time.monotonic() > deadline) and done.cancel():
                raise TimeoutError
        done.result()

    def turn(self) -> bool:
        """Set the runs going that have work. Return whether more of the log is unread."""
        more = self._scan()
        while self._alerts:
            request = self._alerts.popleft()
            self._wake(request[0].run).alerts.append(request)
        for run, job in list(self._jobs.items()):
            if job.is_done:
                self._past_failures += self._jobs.pop(run).failures
        due = [job for job in self._jobs.values() if job.is_due]
        for job in self._with_room(sorted(due, key=lambda job: job.started_at)):
            job.start(job.catch_up)
        return more

    def finish(self) -> None:
        """Export what has closed, finish the W&B runs, and give up on any that hangs."""
        began, self._finishing = time.monotonic(), True
        for job in self._jobs.values():
            job.deadline = began + _DRAIN_SECONDS
        try:
            while self._scan() and time.monotonic() < began + _DRAIN_SECONDS:
                pass
        finally:
            self._close_all(began)

    def hand_over(self) -> None:
        """Another sidecar exports now: write no more, and forget what it will outdate."""
        if self._jobs:
            for job in self._jobs.values():
                job.deadline = 0.0
            self._close_all(time.monotonic(), drain=0.0)
            self._past_failures, self._jobs = self.failures, {}
        self._scanned = None

    def _close_all(self, began: float, drain: float = _DRAIN_SECONDS) -> None:
        left = set(self._jobs.values())
        while left or any(job.is_running for job in self._jobs.values()):
            if time.monotonic() > began + _FINISH_SECONDS:
                logger.warning("W&B did not get everything in time. It catches up at next start.")
                return
            for job in self._with_room([job for job in left if not job.is_running]):
                left.remove(job)
                job.deadline = began + drain
                job.start(job.close)
            time.sleep(0.02)

    def _with_room(self, jobs: list["_Job"]) -> list["_Job"]:
        """Those of `jobs` that may start now. A long backlog of runs is taken a few at a time."""
        busy = sum(job.is_running and not job.was_open for job in self._jobs.values())
        opened = [job for job in jobs if job.export.is_open]
        others = [job for job in jobs if not job.export.is_open]
        return opened + others[: max(0, _MAX_OPENING - busy)]

    def _scan(self) -> bool:
        with self._database.read() as tx:
            if self._scanned is None:
                changes, woken, position = [], self._behind(tx), log.head(tx)
            else:
                changes = log.read(tx, self._scanned, _SCAN)
                woken = [change.run for change in changes]
                position = changes[-1].id if changes else self._scanned
        self._scanned = position
        for run in woken:
            self._wake(run)
        return len(changes) == _SCAN

    def _wake(self, run: str) -> "_Job":
        if run not in self._jobs:
            export = RunExport(run, self._database, self._follower, self._client, self._settings)
            self._jobs[run] = _Job(export, self._throttle)
        self._jobs[run].has_news = True
        return self._jobs[run]

    def _behind(self, tx: Transaction) -> list[str]:
        """The runs that were left with work to do, the latest to be heard first."""
        plans = self._follower.load_all(tx, Plan)
        behind = []
        for stream in sorted(streams.heard_since(tx), key=lambda stream: -stream.heard_at):
            plan = plans.get((stream.run, PLAN_KEY), Plan())
            if plan.ready or plan.waiting or log.read(tx, plan.position, 1, stream.id):
                behind.append(stream.run)
        return behind


class _Job:
    """Runs one export's work on a thread that may hang, and backs off when it fails."""

    def __init__(self, export: RunExport, throttle: Throttle) -> None:
        self._throttle = throttle
        self.export = export
        self.alerts: deque[_Request] = deque()
        self.has_news = False
        self.was_open = False
        self.started_at = float("-inf")
        self.deadline = float("inf")
        self.error: str | None = None
        self.failures = 0
        self._pause = 0.0
        self._resume_at = 0.0
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def is_done(self) -> bool:
        return not (self.is_running or self.has_news or self.error) and self.export.is_settled

    @property
    def is_due(self) -> bool:
        if self.is_running:
            return False
        return (self.has_news and not self.error) or time.monotonic() >= self._resume_at

    def start(self, work: Callable[[], None]) -> None:
        self.has_news, self.was_open = False, self.export.is_open
        self.started_at = time.monotonic()
        # An executor's threads are joined at exit, so one hung call would keep the sidecar alive.
        self._thread = threading.Thread(target=self._try, args=[work], name="wandb", daemon=True)
        self._thread.start()

    def catch_up(self) -> None:
        more = True
        while more and time.monotonic() < self.deadline:
            began = time.thread_time()
            more = self.export.advance()
            rest_until = time.monotonic() + self._throttle.rest_after(time.thread_time() - began)
            while time.monotonic() < rest_until and self.deadline == float("inf"):
                time.sleep(0.1)  # In pieces, so that stopping need not wait for it.
        while self.alerts:
            self._alert(*self.alerts.popleft())

    def _alert(self, notice: Notice, done: Future[None]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                self.export.alert(notice)
            except Exception as error:
                done.set_exception(error)
                raise
            done.set_result(None)

    def close(self) -> None:
        try:
            self.catch_up()
        finally:
            self.export.checkpoint()

    def _try(self, work: Callable[[], None]) -> None:
        run = self.export.run
        try:
            work()
        except Exception as error:
            if self.error is None:
                logger.error("Exporting %r to W&B failed, and will be retried: %r", run, error)
            self.error = f"Exporting {run!r} failed with {type(error).__name__}. See the log."
            self.failures += 1
            self._pause = min(_MAX_BACKOFF, 2 * self._pause or 1.0)
        else:
            if self.error is not None:
                logger.info("Exporting %r to W&B works again.", run)
            self.error, self._pause = None, 0.0
        self._resume_at = time.monotonic() + (self._pause or _POLL_SECONDS)

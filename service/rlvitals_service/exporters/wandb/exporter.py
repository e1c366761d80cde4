"""The W&B export: finding the runs with something to write, and giving each its own thread."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from rlvitals_service.exporters.wandb.job import AlertRequest, ExportJob
from rlvitals_service.exporters.wandb.progress import ExportProgress
from rlvitals_service.exporters.wandb.run import PROGRESS_KEY, RunExport
from rlvitals_service.exporters.wandb.sdk import WandbClient
from rlvitals_service.notify.receiver import WandbAlert
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.worker import Throttle

_SCAN_BATCH = 256  # Log entries that one turn reads.
_MAX_OPENING = 8  # Runs without an open W&B run that are worked on at once.
_ALERT_SECONDS = 30.0  # How long an alert may wait for its run's thread.
# At shutdown, rows are written until the first limit, and W&B runs may upload until the second.
_DRAIN_SECONDS = 10.0
_FINISH_SECONDS = 18.0

logger = logging.getLogger(__name__)


class WandbExporter:
    """Exports every run to one W&B project. Run `turn` and `finish` in a `Worker`.

    `turn` never waits for W&B, and does not raise for it, because the worker's back-off would
    hold up the runs that work. W&B's failures are in `error` and `failures`.

    A partial step waits for `stale_after` seconds. A silent run fails in W&B after that long too,
    so that a slow one doesn't fail between steps. It must also have been last heard before
    `silent_before()`, which discounts the sidecar's own outages.
    """

    def __init__(
        self,
        database: Database,
        project: str,
        data_dir: Path,
        stale_after: float,
        throttle: Throttle | None = None,
        silent_before: Callable[[], float] = time.time,
    ) -> None:
        self._silent_before = silent_before
        self._throttle = throttle or Throttle()
        self._client = WandbClient(project, data_dir)
        self._follower = log.Follower(f"wandb:{project}")
        self._database = database
        self._stale_after = stale_after
        self._scan_position: int | None = None
        self._jobs: dict[str, ExportJob] = {}
        self._past_failures = 0
        self._alerts: deque[AlertRequest] = deque()
        self._finishing = False

    @property
    def error(self) -> str | None:
        """Why some run's latest attempt failed, if one did. It holds no secret."""
        return next((job.error for job in list(self._jobs.values()) if job.error), None)

    @property
    def failures(self) -> int:
        return self._past_failures + sum(job.failures for job in list(self._jobs.values()))

    def alert(self, alert: WandbAlert) -> None:
        """From any thread, have a run's export raise an alert. Returns once W&B has it."""
        done: Future[None] = Future()
        self._alerts.append((alert, done))
        deadline = time.monotonic() + _ALERT_SECONDS
        while not wait([done], timeout=0.1).done:
            # A request that is under way can't be cancelled. The SDK's own timeouts end it.
            if (self._finishing or time.monotonic() > deadline) and done.cancel():
                raise TimeoutError
        done.result()

    def turn(self) -> bool:
        """Start the jobs that have work. Return whether more of the log is unread."""
        more = self._scan()
        while self._alerts:
            alert, done = self._alerts.popleft()
            self._wake(alert.run).queue_alert(alert, done)
        for run, job in list(self._jobs.items()):
            if job.is_done:
                self._past_failures += self._jobs.pop(run).failures
        due = [job for job in self._jobs.values() if job.is_due]
        for job in self._startable(sorted(due, key=lambda job: job.started_at)):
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
        """Stop, because another sidecar exports now. What is in memory would go out of date."""
        if self._jobs:
            for job in self._jobs.values():
                job.deadline = 0.0
            self._close_all(time.monotonic(), drain=0.0)
            self._past_failures, self._jobs = self.failures, {}
        self._scan_position = None

    def _close_all(self, began: float, drain: float = _DRAIN_SECONDS) -> None:
        """Close every job, each of which may write rows until `drain` seconds after `began`."""
        left = set(self._jobs.values())
        while left or any(job.is_running for job in self._jobs.values()):
            if time.monotonic() > began + _FINISH_SECONDS:
                logger.warning("W&B did not get everything in time. It catches up at next start.")
                return
            for job in self._startable([job for job in left if not job.is_running]):
                left.remove(job)
                job.deadline = began + drain
                job.start(job.close)
            time.sleep(0.02)

    def _startable(self, jobs: list[ExportJob]) -> list[ExportJob]:
        """Those of `jobs` that may start now. A long backlog of runs is taken a few at a time."""
        busy = sum(job.is_running and not job.was_open for job in self._jobs.values())
        opened = [job for job in jobs if job.export.is_open]
        others = [job for job in jobs if not job.export.is_open]
        return opened + others[: max(0, _MAX_OPENING - busy)]

    def _scan(self) -> bool:
        """Wake the runs that have new log entries. Return whether more entries are unread."""
        with self._database.read() as tx:
            if self._scan_position is None:
                woken, position = self._unfinished_runs(tx), log.head(tx)
            else:
                woken, position = [], self._scan_position
                for change in log.scan(tx, position, _SCAN_BATCH):
                    woken.append(change.run)
                    position = change.id
        self._scan_position = position
        for run in woken:
            self._wake(run)
        return len(woken) == _SCAN_BATCH

    def _wake(self, run: str) -> ExportJob:
        if run not in self._jobs:
            export = RunExport(
                run,
                self._database,
                self._follower,
                self._client,
                self._stale_after,
                self._silent_before,
            )
            self._jobs[run] = ExportJob(export, self._throttle)
        self._jobs[run].has_new_work = True
        return self._jobs[run]

    def _unfinished_runs(self, tx: Transaction) -> list[str]:
        """The runs that were left with work to do, the most recently active first."""
        saved = self._follower.load_all(tx, ExportProgress)
        behind = []
        for stream in sorted(streams.every(tx), key=lambda stream: -stream.heard_at):
            progress = saved.get((stream.run, PROGRESS_KEY), ExportProgress())
            pending = progress.ready or progress.waiting or progress.awaits_ending
            if pending or log.read(tx, progress.position, 1, stream.id):
                behind.append(stream.run)
        return behind

"""Exporting one run: reading its log, writing the rows, and saving how far W&B has them."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from rlvitals_service.exporters.wandb.progress import ExportProgress, HistoryRow
from rlvitals_service.exporters.wandb.sdk import WandbClient, WandbSession
from rlvitals_service.notify.receiver import WandbAlert
from rlvitals_service.store import log, runs, streams
from rlvitals_service.store.database import Database
from rlvitals_service.store.endings import Activity

PROGRESS_KEY = "plan"  # The key under which the store keeps a run's `ExportProgress`.

_BATCH, _BATCH_BYTES = 64, 2**22  # How much of the log one call of `advance` reads.
# A session ends at either limit, which bounds what a crash repeats and what `finish` must upload.
_SESSION_SECONDS = 3600.0
_SESSION_ROWS = 5000


class RunExport:
    """One run's export, used by one thread at a time.

    The SDK acknowledges nothing but `finish`, so progress is saved only while no session is open.
    """

    def __init__(
        self,
        run: str,
        database: Database,
        follower: log.Follower,
        client: WandbClient,
        stale_after: float,
        silent_before: Callable[[], float],
    ) -> None:
        self.run = run
        self._database = database
        self._follower = follower
        self._client = client
        self._stale_after = stale_after
        self._silent_before = silent_before
        self._progress: ExportProgress | None = None
        self._created_at: float | None = None
        self._session: WandbSession | None = None
        self._unsaved = False
        self._state: Activity | None = None  # The training run's, when it was last read.

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to do until the run's log grows."""
        waits = self._progress and (self._progress.waiting or self._progress.awaits_ending)
        return not (self._session or self._unsaved or waits)

    @property
    def _has_failed(self) -> bool:
        """Whether the training run fell silent. One that ends with an error does so at once."""
        return self._state == "silent"

    def advance(self) -> bool:
        """Export the next batch of log entries. Return whether there is more."""
        now = time.time()
        silent_before = min(now - self._stale_after, self._silent_before())
        with self._database.read() as tx:
            run_streams = streams.of_run(tx, self.run)
            oldest = min(run_streams, key=lambda stream: stream.id, default=None)
            created_at = oldest.created_at if oldest else None
            if self._progress is None:
                saved = self._follower.load(tx, self.run, PROGRESS_KEY, ExportProgress)
                self._progress, self._created_at = saved or ExportProgress(), created_at
            progress = self._progress
            stream_ids = [stream.id for stream in run_streams]
            changes, more = _batch(log.scan_streams(tx, stream_ids, progress.position, _BATCH))
            self._state = runs.ending(tx, run_streams, silent_before).state if run_streams else None
        if created_at is None or created_at != self._created_at:
            # The run was deleted, and a new one may have taken its name.
            self._progress, self._unsaved = None, False
            self.checkpoint()
            return bool(run_streams)

        # Write the old rows before making new ones, so that they don't pile up in an outage.
        self._write_ready(progress, created_at)
        for change in changes:
            progress.apply(change, self._stale_after)
            self._unsaved = True
        if not more:
            progress.stop_waiting(closed_by=now - self._stale_after)
        self._write_ready(progress, created_at)
        active = self._state == "running"
        if progress.awaits_ending and not active:
            if self._has_failed:  # W&B shows it as finished, so it is resumed to correct that.
                self._session_for(progress.generation, created_at)
            progress.awaits_ending, self._unsaved = False, True
        if self._session is None or self._should_end(self._session) or not (active or more):
            self.checkpoint()
        return more

    def alert(self, alert: WandbAlert) -> None:
        """Raise an alert in the current W&B run, and finish that run so that W&B surely has it."""
        if self._progress is None or self._created_at is None:
            self._client.alert(alert)
            return
        session = self._session_for(self._progress.generation, self._created_at)
        try:
            session.alert(alert)
        finally:
            self.checkpoint()
        session.confirm_alert()

    def checkpoint(self) -> None:
        """Finish the W&B run, as failed if the training run has failed, and save the progress."""
        session, self._session = self._session, None
        if session:
            progress, failed = self._progress, False
            if progress and session.generation == progress.generation:
                progress.awaits_ending, failed = self._state == "running", self._has_failed
                self._unsaved = True
            try:
                session.finish(failed=failed)
            except Exception:
                # Any row of the session may be lost, so go back to the progress last saved.
                self._progress, self._unsaved = None, False
                raise
        if self._unsaved:
            with self._database.write() as tx:
                if streams.of_run(tx, self.run):
                    self._follower.save(tx, self.run, PROGRESS_KEY, self._progress)
            self._unsaved = False

    def _write_ready(self, progress: ExportProgress, created_at: float) -> None:
        while progress.ready:
            self._write(progress.ready[0], created_at)
            del progress.ready[0]

    def _session_for(self, generation: int, created_at: float) -> WandbSession:
        if self._session and self._session.generation != generation:
            self.checkpoint()
        self._unsaved = True
        if self._session is None:
            self._session = self._client.open(self.run, created_at, generation)
        return self._session

    def _write(self, row: HistoryRow, created_at: float) -> None:
        session = self._session_for(row.generation, created_at)
        try:
            session.write(row)
        except Exception:
            with suppress(Exception):  # The first failure is the one to report.
                self.checkpoint()
            raise

    def _should_end(self, session: WandbSession) -> bool:
        too_old = time.monotonic() - session.opened_at >= _SESSION_SECONDS
        return too_old or session.rows_written >= _SESSION_ROWS or self._client.needs_restart


def _batch(found: Iterable[log.Change]) -> tuple[list[log.Change], bool]:
    """The first entries, and whether there may be more."""
    changes, size = [], 0
    for change in found:
        changes.append(change)
        size += len(change.data or b"")
        if size > _BATCH_BYTES:
            return changes, True
    return changes, len(changes) == _BATCH

"""The path behind a reporter: a queue, a thread that moves it into the spool, and the uploader."""

import contextlib
import queue
import threading
import time
from collections import deque
from pathlib import Path

import msgspec

from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import END_OF_STEP, Entry, to_records
from rlvitals.reporting.spool import Spool
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.uploader import Uploader
from rlvitals.warn_once import WarnOnce

MAX_QUEUE_BYTES = 256 * 2**20
LINGER_SECONDS = 0.5
"""How long a log may wait to be merged with others, if its step doesn't end first."""

SIDECAR_PATIENCE_SECONDS = 1.9
"""How long closing waits for each answer: a little under the 2 s that are promised."""
LONGEST_DRAIN_SECONDS = 30.0
"""How long closing goes on sending a backlog to a sidecar that does answer."""
LOCAL_PATIENCE_SECONDS = 10.0
"""How long closing waits for a device or disk that makes no progress."""

_ENTRIES_PER_PASS = 512
_END_OF_STEP_RESERVE_BYTES = 16 * 2**20
_POLL_SECONDS = 0.005


class Pipeline:
    """Everything between the training thread and the sidecar.

    The methods that the trainer calls take no lock. So they can't be held up by a thread that is
    stuck on a disk, a device or the network, and they are safe in a signal handler.
    """

    def __init__(
        self, identity: Identity, root: Path, transport: Transport, warnings: WarnOnce
    ) -> None:
        self.identity = identity
        self._warnings = warnings
        self._spool = Spool(root, identity, warnings)
        self._uploader = Uploader(self._spool, transport, warnings)
        self._queue: deque[Entry] = deque()
        self._queued_bytes = 0
        # Each request wakes the thread. `flush` sends a list, to which the thread appends how many
        # records there are once the queue is spooled.
        self._requests: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        self._closing = self._clean = False
        self._last_progress = 0.0
        self._losses_at_last_flush = 0
        self._thread = threading.Thread(target=self._run, name="rlvitals-spooler", daemon=True)
        self._uploader.thread.start()
        self._thread.start()

    def put(self, entry: Entry, nbytes: int) -> None:
        ends_step = entry[1] is END_OF_STEP
        # Ends of steps have room of their own, so that steps still close when logs are dropped.
        if self._queued_bytes > MAX_QUEUE_BYTES + (_END_OF_STEP_RESERVE_BYTES if ends_step else 0):
            self._warnings.lose(
                "queue full",
                "logs are coming faster than they can be spooled, so some are being dropped. "
                "Log less often, or set RLVITALS_SPOOL_DIR to a faster disk.",
            )
            return
        self._queued_bytes += nbytes
        self._queue.append(entry)
        if ends_step:
            self._requests.put(None)

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        spooled: list[int] = []
        self._requests.put(spooled)
        self._uploader.hurried = True
        try:
            while not self._is_settled(spooled):
                if time.monotonic() >= deadline or not self._thread.is_alive():
                    return self._is_settled(spooled) and self._lost_nothing()
                time.sleep(_POLL_SECONDS)
            return self._lost_nothing()
        finally:
            self._uploader.hurried = self._closing

    def begin_close(self, *, clean: bool) -> None:
        self._last_progress, self._clean = time.monotonic(), clean
        self._closing = True
        self._requests.put(None)

    def wait_closed(self) -> None:
        while self._thread.is_alive():
            if time.monotonic() - self._last_progress > LOCAL_PATIENCE_SECONDS:
                self._warnings.warn("stuck", "closed without waiting for a stuck device or disk.")
                return
            self._thread.join(0.1)

    def _is_settled(self, spooled: list[int]) -> bool:
        """Whether every record that was logged before the flush has left the spool."""
        if not self._thread.is_alive():
            spooled = [self._spool.appended]
        return bool(spooled) and self._spool.settled >= spooled[0] and self._uploader.caught_up

    def _lost_nothing(self) -> bool:
        """Whether no data was dropped since this was last asked."""
        before, self._losses_at_last_flush = self._losses_at_last_flush, self._warnings.losses
        return before == self._losses_at_last_flush

    def _run(self) -> None:
        closing = False
        while not closing:
            requests = self._wait_for_requests()
            closing = self._closing  # Read before the queue is, so that no last entry is missed.
            self._spool_queue()
            for request in requests:
                if request is not None:
                    request.append(self._spool.appended)
        self._close()

    def _wait_for_requests(self) -> list[list[int] | None]:
        requests = []
        with contextlib.suppress(queue.Empty):
            requests.append(self._requests.get(timeout=LINGER_SECONDS))
        return requests + [self._requests.get() for _ in range(self._requests.qsize())]

    def _spool_queue(self) -> None:
        """Spool what is queued now, in passes, so that room is freed as it goes."""
        left, nbytes = len(self._queue), self._queued_bytes
        while left:
            count = min(left, _ENTRIES_PER_PASS)
            self._spool_entries([self._queue.popleft() for _ in range(count)])
            freed = nbytes * count // left
            left, nbytes = left - count, nbytes - freed
            self._queued_bytes -= freed
            self._last_progress = time.monotonic()
        if not self._queue:
            self._queued_bytes = 0  # Two threads update it without a lock, so it can drift.

    def _spool_entries(self, entries: list[Entry]) -> None:
        encoded: list[bytes] = []
        try:
            for record in to_records(entries, self._warnings):
                record.seq = self._spool.appended + len(encoded)
                encoded.append(msgspec.json.encode(record))
            self._spool.append(encoded)
        except Exception as error:
            self._warnings.lose("spooler", f"dropped logs that could not be spooled: {error!r}")
        self._uploader.wake()

    def _close(self) -> None:
        """Let the uploader empty the spool while it makes progress, then give up the spool."""
        uploader, began = self._uploader, time.monotonic()
        if self._clean:
            self._spool.mark_closed()
        uploader.finish(send_closed=self._clean)
        while uploader.thread.is_alive():
            self._last_progress = now = time.monotonic()
            quiet = now - max(began, uploader.last_progress)
            if quiet > SIDECAR_PATIENCE_SECONDS or now - began > LONGEST_DRAIN_SECONDS:
                break
            uploader.thread.join(0.02)
        uploader.stop()
        self._spool.release(finished=uploader.finished)
        if self._spool.settled < self._spool.appended and not uploader.has_warned:
            self._warnings.warn(
                "undelivered",
                "closed before the sidecar had taken every record. The rest stay in "
                f"{self._spool.folder}, and this run's next reporter sends them.",
            )

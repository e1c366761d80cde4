"""The path behind a reporter: a queue, a thread that moves it into the spool, and the uploader."""

import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.inbox import AlertInbox
from rlvitals.reporting.records import END_OF_STEP, Entry, to_records
from rlvitals.reporting.spool import Spool
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.uploader import Uploader
from rlvitals.warn_once import WarnOnce

if TYPE_CHECKING:
    from rlvitals.reporting.rollout_pipeline import RolloutPipeline

MAX_QUEUE_BYTES = 256 * 2**20
LINGER_SECONDS = 0.5
"""How long a log may wait to be merged with others, if its step doesn't end first."""

SIDECAR_PATIENCE_SECONDS = 1.7
"""How long closing waits for each answer. With the last push, it is under the 2 s promised."""
LONGEST_SPOOLING_SECONDS = 25.0
"""How long closing goes on moving the queue into the spool."""
LONGEST_DRAIN_SECONDS = 29.5
"""How long closing may take, if the sidecar does answer: a little under the 30 s promised."""
LOCAL_PATIENCE_SECONDS = 10.0
"""How long closing waits for a device or disk that makes no progress."""

_ENTRIES_PER_PASS = 512
_END_OF_STEP_RESERVE_BYTES = 16 * 2**20
_POLL_SECONDS = 0.005
_LAST_PUSH_SECONDS = 0.2
_DROPPED: Entry = (None, None, None, 0.0)
"""Stands in the queue for calls that were dropped."""

Translate = Callable[
    [Iterable[Entry]], Iterable[wire.Record | wire.Checkpoint | FlatConfig | Identity]
]
"""Turns calls into records. An `Identity` among them begins a new sender, for those after it."""

_Positions = list[tuple[Spool, int]]
"""Each sender's spool, and the number of its next record."""


class Pipeline:
    """Everything between the training thread and the sidecar.

    The methods that the trainer calls take no lock. So they can't be held up by a thread that is
    stuck on a disk, a device or the network, and they are safe in a signal handler.

    Without a `transport` it is offline, and only spools. A `first_seq` above 0 continues a sender
    that an earlier pipeline began. `is_rolling_back` says whether the sender with a given start is
    redoing old steps, or has given way to a later one.
    """

    def __init__(
        self,
        identity: Identity,
        root: Path,
        transport: Transport | None,
        warnings: WarnOnce,
        translate: Translate | None = None,
        *,
        first_seq: int = 0,
        is_rolling_back: Callable[[float], bool] = lambda started: False,
        inbox: AlertInbox | None = None,
    ) -> None:
        self._root, self._transport, self._warnings = root, transport, warnings
        self._translate = translate or (lambda entries: to_records(entries, warnings))
        self._spool = Spool(root, identity, warnings, offline=not transport, first_seq=first_seq)
        inbox = inbox or AlertInbox()
        self._uploader = (
            Uploader(self._spool, transport, warnings, is_rolling_back, inbox)
            if transport
            else None
        )
        self._rollouts: RolloutPipeline | None = None
        self._queue: deque[Entry] = deque()
        self._queued_bytes = 0
        self._oldest_queued = 0.0
        self._dropping = False
        # Each request wakes the thread. `flush` sends a list, to which the thread appends how far
        # the spools go once the queue is in them.
        self._requests: queue.SimpleQueue[list[_Positions] | None] = queue.SimpleQueue()
        self._closing = self._clean = self._released = self._wakes_uploader = False
        self._error: str | None = None
        self._close_began = math.inf
        self._last_progress = 0.0
        self._losses_at_last_flush = 0
        self._thread = threading.Thread(target=self._run, name="rlvitals-spooler", daemon=True)
        if self._uploader:
            self._uploader.thread.start()
        self._thread.start()

    @property
    def identity(self) -> Identity:
        """The current sender."""
        return self._spool.identity

    @property
    def next_seq(self) -> int:
        return self._spool.appended

    def put(self, entry: Entry, nbytes: int) -> None:
        """Queue a call. One of 0 bytes is a marker for `translate`, and is never dropped."""
        ends_step = entry[1] is END_OF_STEP
        # Ends of steps have room of their own, so that steps still close when logs are dropped.
        room = MAX_QUEUE_BYTES + (_END_OF_STEP_RESERVE_BYTES if ends_step else 0)
        if nbytes and self._queued_bytes > room:
            self._warnings.lose(
                "queue full",
                "logs are coming faster than they can be spooled, so some are being dropped. "
                "Log less often, or set RLVITALS_SPOOL_DIR to a faster disk.",
            )
            if not self._dropping:
                self._append(_DROPPED)
            self._dropping = True
            return
        self._dropping = False
        self._queued_bytes += nbytes
        self._append(entry)
        if ends_step or not nbytes:
            self._requests.put(None)

    def put_rollouts(self, entry: Entry) -> None:
        """Queue a call with `LoggedRollouts`. They take none of the statistics' room."""
        rollouts = self._rollouts or self._start_rollouts()
        if rollouts.admit(entry[1]):
            self._append(entry)
            if rollouts.is_piling_up:
                self._requests.put(None)

    def _append(self, entry: Entry) -> None:
        if not self._queue:
            self._oldest_queued = time.monotonic()
        self._queue.append(entry)

    def _start_rollouts(self) -> "RolloutPipeline":
        """The caller's thread does this, because the reporter's own must import nothing."""
        from rlvitals.reporting.rollout_pipeline import RolloutPipeline

        transport = self._transport and self._transport.another()
        made = RolloutPipeline(self.identity, self._root, transport, self._warnings)
        if self._rollouts is None:  # Another thread may have been first.
            self._rollouts = made
            made.start()
        return self._rollouts

    def wake_uploader(self) -> None:
        """Have the spooler do it, because waking the uploader takes a lock."""
        self._wakes_uploader = True
        self._requests.put(None)

    def flush(self, timeout: float, *, consume: bool = True) -> bool:
        """Without `consume`, the next flush still reports the losses that this one does."""
        began = time.monotonic()
        deadline = began + timeout
        spooled: list[_Positions] = []
        self._requests.put(spooled)
        self._hurry(True)
        try:
            while not self._is_settled(spooled):
                if time.monotonic() >= deadline or not self._thread.is_alive():
                    return self._is_settled(spooled) and self._all_is_well(consume)
                time.sleep(_POLL_SECONDS)
            if self._rollouts:
                self._rollouts.wait(began, deadline)
            return self._all_is_well(consume)
        finally:
            self._hurry(self._closing)

    def begin_close(self, *, clean: bool, error: str | None = None) -> None:
        """`error` describes the exception that ended the sender, if it did not end cleanly."""
        self._last_progress = self._close_began = time.monotonic()
        self._clean, self._error = clean, error
        self._closing = True
        self._requests.put(None)

    def wait_closed(self) -> None:
        while self._thread.is_alive() and not self._released:
            if time.monotonic() - self._last_progress > LOCAL_PATIENCE_SECONDS:
                self._warnings.warn("stuck", "closed without waiting for a stuck device or disk.")
                return
            self._thread.join(0.02)
        # Looking up the sidecar's name for the last push can't be given a timeout of its own.
        self._thread.join(self._last_progress + _LAST_PUSH_SECONDS - time.monotonic())

    def _hurry(self, hurried: bool) -> None:
        if self._uploader:
            self._uploader.hurried = hurried

    def _positions(self) -> _Positions:
        spools = self._uploader.spools.copy() if self._uploader else [self._spool]
        return [(spool, spool.appended) for spool in spools]

    def _is_settled(self, spooled: list[_Positions]) -> bool:
        """Whether all that was logged before the flush has left the spool or, offline, is in it."""
        if not self._thread.is_alive():
            spooled = [self._positions()]
        if not spooled or not self._uploader:
            return bool(spooled)
        return self._uploader.caught_up and all(spool.settled >= n for spool, n in spooled[0])

    def _all_is_well(self, consume: bool) -> bool:
        """Whether no data was dropped since this was last asked, and the latest counts."""
        before, losses = self._losses_at_last_flush, self._warnings.losses
        if consume:
            self._losses_at_last_flush = losses
        kept = not self._uploader.uncounted if self._uploader else self._spool.on_disk
        return kept and before == losses

    def _run(self) -> None:
        closing = False
        while not closing:
            self._spool.touch()
            requests = self._wait_for_requests()
            closing = self._closing  # Read before the queue is, so that no last entry is missed.
            self._spool_queue()
            if self._wakes_uploader and self._uploader:
                self._wakes_uploader = False
                self._uploader.wake()
            if self._rollouts and (closing or any(each is not None for each in requests)):
                self._rollouts.flush()
            for request in requests:
                if request is not None:
                    request.append(self._positions())
        self._close()

    def _wait_for_requests(self) -> list[list[_Positions] | None]:
        """Wait for a request, or until the oldest queued call has waited `LINGER_SECONDS`."""
        requests: list[list[_Positions] | None] = []
        timeout = LINGER_SECONDS
        while not requests and timeout > 0:
            try:
                requests.append(self._requests.get(timeout=timeout))
            except queue.Empty:
                timeout = self._oldest_queued + LINGER_SECONDS - time.monotonic()
        return requests + [self._requests.get() for _ in range(self._requests.qsize())]

    def _spool_queue(self) -> None:
        """Spool what is queued now, in passes, so that room is freed as it goes."""
        left, nbytes = len(self._queue), self._queued_bytes
        while left:
            if time.monotonic() - self._close_began > LONGEST_SPOOLING_SECONDS:
                self._drop_queue()
                break
            count = min(left, _ENTRIES_PER_PASS)
            entries = [self._queue.popleft() for _ in range(count)]
            for dropped, group in itertools.groupby(entries, lambda entry: entry is _DROPPED):
                if dropped:
                    self._spool.skip()
                else:
                    self._spool_entries(list(group))
            self._spool.touch()
            freed = nbytes * count // left
            left, nbytes = left - count, nbytes - freed
            self._queued_bytes -= freed
            self._last_progress = time.monotonic()
        if not self._queue:
            self._queued_bytes = 0  # Two threads update it without a lock, so it can drift.

    def _drop_queue(self) -> None:
        self._warnings.lose(
            "queue left",
            f"closing ran out of time, and dropped the last {len(self._queue):,} calls before they "
            "were spooled. Log less often, or call flush(None) before close().",
        )
        self._queue.clear()
        self._spool.skip()

    def _spool_entries(self, entries: list[Entry]) -> None:
        encoded: list[bytes] = []
        rollouts = self._rollouts
        calls = rollouts.divert(entries, lambda: self.identity) if rollouts else entries
        try:
            for item in self._translate(calls):
                if isinstance(item, Identity):
                    self._spool.append(encoded)
                    encoded = []
                    self._begin_sender(item)
                elif isinstance(item, FlatConfig):
                    self._spool.set_config(item)
                else:
                    item.seq = self._spool.appended + len(encoded)
                    encoded.append(msgspec.json.encode(item))
            self._spool.append(encoded)
        except Exception as error:
            self._warnings.lose("spooler", f"dropped logs that could not be spooled: {error!r}")
            self._spool.skip()
        if self._uploader:
            self._uploader.wake()

    def _begin_sender(self, identity: Identity) -> None:
        former = self._spool
        former.end()
        self._spool = Spool(self._root, identity, self._warnings, offline=not self._uploader)
        if self._uploader:
            self._uploader.spools.append(self._spool)
        else:
            former.release(finished=False)

    def _close(self) -> None:
        """Give up the spools, once the uploader has emptied them or makes no more progress."""
        self._spool.end(closed=self._clean, error=self._error)
        uploader, transport = self._uploader, self._transport
        if not uploader or not transport:
            self._spool.release(finished=False)
            self._close_rollouts()
            return
        self._drain(uploader)
        self._close_rollouts()
        finished, positions = uploader.finished, self._positions()
        last_push = None if finished else uploader.last_push()
        for spool, _ in positions:
            spool.release(finished=finished)
        if any(spool.settled < n for spool, n in positions) and not uploader.has_warned:
            self._warnings.warn(
                "undelivered",
                "closed before the sidecar had taken every record. The rest stay in "
                f"{self._spool.folder}, and this run's next reporter sends them. "
                "So does `rlvitals sync`.",
            )
        self._last_progress, self._released = time.monotonic(), True
        if last_push:
            transport.push_without_waiting(last_push)

    def _close_rollouts(self) -> None:
        if self._rollouts:
            self._rollouts.wait(self._close_began, math.inf)
            self._rollouts.stop()

    def _drain(self, uploader: Uploader) -> None:
        # A sidecar that is known to be down has had its time while the queue was spooled.
        began = self._close_began if uploader.has_warned else time.monotonic()
        uploader.finish()
        while uploader.thread.is_alive():
            self._last_progress = now = time.monotonic()
            quiet = now - max(began, uploader.last_progress)
            if quiet > SIDECAR_PATIENCE_SECONDS or now - self._close_began > LONGEST_DRAIN_SECONDS:
                break
            uploader.thread.join(0.02)
        uploader.stop()

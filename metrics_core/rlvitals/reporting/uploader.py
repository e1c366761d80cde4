"""The thread that empties spools into the sidecar. It is the only one that touches the network."""

import random
import threading
import time

from rlvitals import wire
from rlvitals.http import Backoff
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import without_slices
from rlvitals.reporting.spool import Orphan, Spool, orphans, read_records
from rlvitals.reporting.transport import Failed, Refused, Transport
from rlvitals.warn_once import WarnOnce

HEARTBEAT_SECONDS = 10.0
ORPHAN_SCAN_SECONDS = 60.0
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10.0
HURRIED_RETRY_SECONDS = 0.25


class _StoppedError(Exception):
    """The reporter has closed and waits no longer."""


class Uploader:
    """Sends heartbeats, the records that earlier reporters left, and then this reporter's own.

    Attributes:
        caught_up: What earlier reporters had left at the start has been sent.
        finished: Everything has been sent, after `finish`.
        last_progress: When the sidecar last answered a push, on the monotonic clock.
        hurried: A `flush` or `close` is waiting, so retries come quickly.
    """

    def __init__(self, spool: Spool, transport: Transport, warnings: WarnOnce) -> None:
        self.caught_up = self.finished = self.hurried = False
        self.last_progress = 0.0
        self.thread = threading.Thread(target=self._run, name="rlvitals-uploader", daemon=True)
        self._spool, self._transport, self._warnings = spool, transport, warnings
        self._identity = spool.identity
        self._work = threading.Event()
        self._stopped = threading.Event()
        self._finishing = self._send_closed = False
        self._heartbeat_seconds = HEARTBEAT_SECONDS
        self._next_heartbeat = self._next_orphan_scan = 0.0
        self._failures = 0
        self._backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._orphan: Orphan | None = None
        # Drawing from the global generator would change a seeded training run.
        self._random = random.Random()

    @property
    def has_warned(self) -> bool:
        """The user has been told why the sidecar is taking nothing at present."""
        return self._failures > 1

    def wake(self) -> None:
        self._work.set()

    def finish(self, *, send_closed: bool) -> None:
        """End once the spool is empty. Nothing may be appended after this."""
        self._send_closed = send_closed
        self._finishing = self.hurried = True
        self.wake()

    def stop(self) -> None:
        """Send nothing more. The thread itself may be stuck in a request for a while yet."""
        self._stopped.set()
        self.wake()
        if orphan := self._orphan:
            orphan.lock.release()

    def _run(self) -> None:
        while not self.finished and not self._stopped.is_set():
            try:
                self._send_next()
            except _StoppedError:
                break
            except Exception as error:
                self._warnings.warn("sender", f"sending failed, and will be retried: {error!r}")
                self._stopped.wait(1)
        self._transport.close()

    def _send_next(self) -> None:
        """Send the oldest segment. With nothing to send, finish, or wait for more."""
        self._work.clear()
        finishing = self._finishing  # Read before the spool is, so that no last record is missed.
        if time.monotonic() >= self._next_orphan_scan:
            self._next_orphan_scan = time.monotonic() + ORPHAN_SCAN_SECONDS
            self._send_orphans()
        if oldest := self._spool.oldest():
            segment, records = oldest
            self._deliver(self._identity, records)
            self._spool.discard(segment)
        elif finishing:
            if self._send_closed:
                self._push(self._identity.push_body([], closed=True))
            self.finished = True
        elif failure := self._heartbeat_if_due():
            self._back_off(failure)
        else:
            self._reset_failures()
            self._work.wait(self._next_heartbeat - time.monotonic())

    def _send_orphans(self) -> None:
        for orphan in orphans(self._spool, self._warnings):
            self._orphan = orphan
            try:
                for path in orphan.segments:
                    self._deliver(orphan.identity, read_records(path, self._warnings))
                    path.unlink(missing_ok=True)
                if orphan.closed:
                    self._push(orphan.identity.push_body([], closed=True))
                orphan.remove()
            except OSError as error:
                self._warnings.warn("orphan", f"can't send an earlier reporter's spool: {error}.")
        self.caught_up = True

    def _deliver(self, identity: Identity, records: list[bytes]) -> None:
        """Return once each record is stored or set aside.

        The sidecar refuses a push as a whole, so a refused one is bisected to find the bad records.
        That is pointless when the fault is in the identity, which every half would repeat.
        """
        if not records:
            return
        body = identity.push_body(records)
        outcome = self._push(body)
        if isinstance(outcome, wire.Reply):
            if outcome.superseded and identity is self._identity:
                self._warnings.warn(
                    "superseded",
                    f"new records of attempt {identity.attempt} don't count, because their steps "
                    "belong to another launch. Use a new run name; or call end_step, and give all "
                    "ranks the same higher attempt= (or RLVITALS_ATTEMPT).",
                )
        elif len(records) > 1 and outcome.field not in Identity.__struct_fields__:
            self._deliver(identity, records[: len(records) // 2])
            self._deliver(identity, records[len(records) // 2 :])
        elif len(records) == 1 and self._deliver_totals(identity, records[0]):
            self._warnings.lose(
                "slices",
                f"sent records without their slices, which the sidecar refused: {outcome.problem} "
                "Give each label fewer values, and pass sample ids as ids=.",
            )
        else:
            where = self._spool.set_aside(body)
            self._warnings.lose(
                "refused", f"the sidecar refused records: {outcome.problem} {where}"
            )

    def _deliver_totals(self, identity: Identity, record: bytes) -> bool:
        """Send a record without its slices, so that too many don't cost a step its totals."""
        totals = without_slices(record)
        outcome = totals and self._push(identity.push_body([totals]))
        return isinstance(outcome, wire.Reply)

    def _push(self, body: bytes) -> wire.Reply | Refused:
        """Retry until it is stored or refused. The sidecar drops repeats by their `seq`."""
        while not self._stopped.is_set():
            outcome = self._heartbeat_if_due() or self._transport.push(body)
            if not isinstance(outcome, Failed):
                self._reset_failures()
                self.last_progress = time.monotonic()
                return outcome
            self._back_off(outcome)
        raise _StoppedError

    def _heartbeat_if_due(self) -> Failed | None:
        """Send a heartbeat if one is due."""
        if time.monotonic() < self._next_heartbeat:
            return None
        outcome = self._transport.push(self._identity.push_body([]))
        if isinstance(outcome, Failed):
            return outcome
        if isinstance(outcome, wire.Reply):
            wanted = outcome.heartbeat_seconds or HEARTBEAT_SECONDS
            self._heartbeat_seconds = min(max(wanted, 0.05), 3600.0)
        # Only the first heartbeat counts as progress. If all did, closing would keep waiting for a
        # sidecar that answers heartbeats but stores no records.
        if not self._next_heartbeat:
            self.last_progress = time.monotonic()
        self._next_heartbeat = time.monotonic() + self._heartbeat_seconds
        return None

    def _reset_failures(self) -> None:
        self._failures = 0
        self._backoff.reset()

    def _back_off(self, failure: Failed) -> None:
        """Wait before a retry. Being hurried shortens our own delay, but never Retry-After."""
        self._failures += 1
        # The first failure is not warned of: a server may drop an idle connection as it is reused.
        if self.has_warned:
            self._warnings.warn(
                failure.kind, f"{failure.problem} Training goes on, and records wait in the spool."
            )
        # Both delays have jitter, so that ranks that failed together don't retry together.
        deadline = time.monotonic() + self._backoff.next_delay() * self._random.uniform(0.5, 1)
        self._stopped.wait(failure.retry_after * self._random.uniform(1, 1.2))
        while (left := deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(left, HURRIED_RETRY_SECONDS)) or self.hurried:
                break

"""The thread that empties spools into the sidecar. It is the only one that touches the network."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.http import Backoff
from rlvitals.reporting import files, folders
from rlvitals.reporting.delivery import (
    PushFields,
    SenderDelivery,
    push_fields,
    warn_of_refused_config,
)
from rlvitals.reporting.inbox import AlertInbox
from rlvitals.reporting.spool import Spool
from rlvitals.reporting.transport import Failed, Refused, Transport
from rlvitals.warn_once import WarnOnce

HEARTBEAT_SECONDS = 10.0
ORPHAN_SCAN_SECONDS = 60.0
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10.0
HURRIED_RETRY_SECONDS = 0.25
FOLLOW_UP_SECONDS = (0.3, 1.5)
"""The rules judge a step only after its push was answered. So if alerts are read, and no further
push comes, the first rank sends heartbeats this long after it."""

_MAX_UNANSWERED_BYTES = 48 * 2**10
"""A paused sidecar's machine holds this much of a request for it."""


class _StoppedError(Exception):
    """The reporter has closed and waits no longer."""


class Uploader:
    """Sends heartbeats, the records that earlier reporters left, and then this reporter's own.

    Attributes:
        spools: The backlog of each of this reporter's senders, oldest first. The last is current.
        uncounted: The latest of this reporter's records were stored, but don't count.
        caught_up: What earlier reporters had left at the start has been sent.
        finished: Everything has been sent, after `finish`.
        last_progress: When the sidecar last answered a push, on the monotonic clock.
        hurried: A `flush` or `close` is waiting, so retries come quickly.
    """

    def __init__(
        self,
        spool: Spool,
        transport: Transport,
        warnings: WarnOnce,
        is_rolling_back: Callable[[float], bool],
        inbox: AlertInbox,
    ) -> None:
        self.caught_up = self.finished = self.hurried = self.uncounted = False
        self.last_progress = 0.0
        self.thread = threading.Thread(target=self._run, name="rlvitals-uploader", daemon=True)
        self.spools = deque([spool])
        self._transport, self._warnings = transport, warnings
        self._is_rolling_back = is_rolling_back
        self._inbox = inbox
        self._follow_ups: list[float] = []
        self._database: str | None = None
        self._announced: Spool | None = None
        self._sent_config: FlatConfig | None = None
        self._work = threading.Event()
        self._stopped = threading.Event()
        self._finishing = False
        self._heartbeat_seconds = HEARTBEAT_SECONDS
        self._next_heartbeat = self._next_orphan_scan = 0.0
        self._failures = 0
        self._backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        self._orphan_lock: files.Lock | None = None
        # Drawing from the global generator would change a seeded training run.
        self._random = random.Random()

    @property
    def has_warned(self) -> bool:
        """The user has been told why the sidecar is taking nothing at present."""
        return self._failures > 1

    def wake(self) -> None:
        self._work.set()

    def finish(self) -> None:
        """End once the spools are empty. The current one must have ended."""
        self._finishing = self.hurried = True
        self.wake()

    def stop(self) -> None:
        """Send nothing more. The thread itself may be stuck in a request for a while yet."""
        self._stopped.set()
        self.wake()
        if lock := self._orphan_lock:
            lock.release()

    def last_push(self) -> bytes | None:
        """How the sender ended, with its backlog if that is small, for a sidecar that is not waited
        for. None if there is nothing to say."""
        spool = self.spools[-1]
        if not (spool.ending and spool.ending.is_news):
            return None
        records = spool.backlog() if spool.backlog_bytes <= _MAX_UNANSWERED_BYTES else []
        # No `sent_at`: it may be read much later, and the sender's clock would then seem wrong.
        return msgspec.json.encode(push_fields(spool.identity, records, spool.ending))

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
        spool = self.spools[0]
        replaced = len(self.spools) > 1  # Likewise.
        delivery = SenderDelivery(spool.identity, spool.folder, self._push_own, self._warnings)
        self._try_config(spool)
        if oldest := spool.oldest():
            segment, records = oldest
            delivery.send(records)
            spool.discard(segment)
        elif replaced:
            spool.release(finished=True)
            self.spools.popleft()
        elif finishing:
            delivery.send_ending(spool.ending)
            self._try_config(spool)
            self.finished = True
        elif failure := self._heartbeat_if_due():
            self._back_off(failure)
        else:
            self._reset_failures()
            self._work.wait(self._heartbeat_time() - time.monotonic())

    def _try_config(self, spool: Spool) -> None:
        """Send a new config. A failure waits for the next turn, so that it holds up no record."""
        config = spool.config
        if config is None or config is self._sent_config:
            return
        fields = push_fields(spool.identity, []) | msgspec.to_builtins(config)
        outcome = self._try_push(fields, own=True)
        if isinstance(outcome, Refused):
            warn_of_refused_config(self._warnings, outcome)
        if not isinstance(outcome, Failed):
            self._sent_config, self.last_progress = config, time.monotonic()

    def _send_orphans(self) -> None:
        spools = self.spools.copy()
        own = [spool.folder for spool in spools]
        for orphan, lock in folders.orphans(own, spools[-1].identity, self._warnings):
            self._orphan_lock = lock
            delivery = SenderDelivery(
                orphan.header.sender, orphan.path, self._push, self._warnings, orphan.config()
            )
            try:
                for path in orphan.segments():
                    delivery.send(folders.read_records(path, self._warnings))
                    path.unlink(missing_ok=True)
                delivery.send_ending(orphan.ending())
                folders.remove(orphan.path, lock)
            except OSError as error:
                self._warnings.warn("orphan", f"can't send an earlier reporter's spool: {error}.")
        self.caught_up = True

    def _push_own(self, fields: PushFields) -> wire.Reply | Refused:
        self._follow_ups = []
        outcome = self._push(fields, own=True)
        if fields["rank"] == 0:
            self._follow_ups = [time.monotonic() + delay for delay in FOLLOW_UP_SECONDS]
        if isinstance(outcome, wire.Reply) and (outcome.accepted or outcome.superseded):
            self.uncounted = bool(outcome.superseded)
            # Another rank may show a rollback first. This one then sends these records again.
            if self.uncounted and not self._is_rolling_back(fields["started"]):
                self._warnings.lose(
                    "superseded",
                    f"new records of attempt {fields['attempt']} don't count, because their steps "
                    "belong to another launch. Use a new run name; or call end_step, and give all "
                    "ranks the same higher attempt= (or RLVITALS_ATTEMPT).",
                )
        return outcome

    def _push(self, fields: PushFields, *, own: bool = False) -> wire.Reply | Refused:
        """Retry until it is stored or refused. The sidecar drops repeats by their `seq`."""
        while not self._stopped.is_set():
            outcome = self._heartbeat_if_due() or self._try_push(fields, own=own)
            if not isinstance(outcome, Failed):
                self._reset_failures()
                self.last_progress = time.monotonic()
                return outcome
            self._back_off(outcome)
        raise _StoppedError

    def _try_push(self, fields: PushFields, *, own: bool) -> wire.Reply | Refused | Failed:
        """Only this process's `own` records were timed by the clock that `sent_at` reads."""
        live = {"sent_at": time.time(), "want_alerts": True} if own else {}
        outcome = self._transport.push(msgspec.json.encode(fields | live))
        if isinstance(outcome, Failed):
            self._inbox.lose_contact()
        elif isinstance(outcome, wire.Reply):
            self._warn_of(outcome)
            if own:
                self._inbox.receive(fields["started"], outcome.alerts, 2 * HEARTBEAT_SECONDS)
        return outcome

    def _warn_of(self, reply: wire.Reply) -> None:
        for warning in reply.warnings:
            self._warnings.warn("sidecar", warning, warning)
        if reply.database and self._database not in (None, reply.database):
            self._warnings.warn(
                "database",
                f"the sidecar at {self._transport.url} now has another database, which may lack "
                "what it had acknowledged. Steps that lost records are partial. If you did not "
                "mean that, restart it with its earlier data folder or database.",
                reply.database,
            )
        self._database = reply.database or self._database

    def _heartbeat_time(self) -> float:
        follow_ups = self._follow_ups if self._inbox.is_read else []
        return min([self._next_heartbeat, *follow_ups])

    def _heartbeat_if_due(self) -> Failed | None:
        """Send a heartbeat if one is due, as it is at once for a new sender."""
        spool = self.spools[-1]
        if spool is self._announced and time.monotonic() < self._heartbeat_time():
            return None
        fields = push_fields(spool.identity, []) | {"next_seq": spool.settled}
        outcome = self._try_push(fields, own=True)
        if isinstance(outcome, Failed):
            return outcome
        if isinstance(outcome, wire.Reply):
            wanted = outcome.heartbeat_seconds or HEARTBEAT_SECONDS
            self._heartbeat_seconds = min(max(wanted, 0.05), 3600.0)
        # Only the first heartbeat counts as progress. If all did, closing would keep waiting for a
        # sidecar that answers heartbeats but stores no records.
        if not self._announced:
            self.last_progress = time.monotonic()
        self._announced = spool
        self._follow_ups = [due for due in self._follow_ups if due > time.monotonic()]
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

"""The thread that empties spools into the sidecar. It is the only one that touches the network."""

import random
import threading
import time

from rlvitals import wire
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import without_slices
from rlvitals.reporting.spool import Orphan, Spool, orphans, read_records
from rlvitals.reporting.transport import Failed, Refused, Transport
from rlvitals.warn_once import WarnOnce

HEARTBEAT_SECONDS = 10.0
ADOPTION_SECONDS = 60.0
FIRST_RETRY_SECONDS = 0.1
LONGEST_RETRY_SECONDS = 10.0
HURRIED_RETRY_SECONDS = 0.25


class _StoppedError(Exception):
    """The reporter has closed and waits no longer."""


class Sender:
    """Sends heartbeats, then what earlier reporters left, then this one's records.

    Attributes:
        caught_up: What earlier reporters had left at the start has been sent.
        finished: Everything has been sent, after `finish`.
        progressed: When the sidecar last took something off the backlog, on the monotonic clock.
        hurried: Someone is waiting, so don't back off for long.
    """

    def __init__(self, spool: Spool, transport: Transport, trouble: WarnOnce) -> None:
        self.caught_up = self.finished = self.hurried = False
        self.progressed = 0.0
        self.thread = threading.Thread(target=self._run, name="rlvitals-sender", daemon=True)
        self._spool, self._transport, self._trouble = spool, transport, trouble
        self._identity = spool.identity
        self._work = threading.Event()
        self._stopped = threading.Event()
        self._finishing = self._say_closed = False
        self._heartbeat_seconds = HEARTBEAT_SECONDS
        self._next_heartbeat = self._next_adoption = 0.0
        self._failures = 0
        self._orphan: Orphan | None = None
        # Drawing from the global generator would change a seeded training run.
        self._random = random.Random()

    @property
    def explained(self) -> bool:
        """The user has been told why the sidecar is taking nothing at present."""
        return self._failures > 1

    def wake(self) -> None:
        self._work.set()

    def finish(self, *, say_closed: bool) -> None:
        """End once the spool is empty. Nothing may be appended after this."""
        self._say_closed = say_closed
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
                self._turn()
            except _StoppedError:
                break
            except Exception as error:
                self._trouble.warn("sender", f"sending failed, and will be retried: {error!r}")
                self._stopped.wait(1)
        self._transport.close()

    def _turn(self) -> None:
        self._work.clear()
        finishing = self._finishing  # Read before the spool is, so that no last record is missed.
        if time.monotonic() >= self._next_adoption:
            self._next_adoption = time.monotonic() + ADOPTION_SECONDS
            self._adopt()
        if oldest := self._spool.oldest():
            batch, records = oldest
            self._deliver(self._identity, records)
            self._spool.discard(batch)
        elif finishing:
            if self._say_closed:
                self._push(self._identity.push([], closed=True))
            self.finished = True
        elif failure := self._beat():
            self._back_off(failure)
        else:
            self._failures = 0
            self._work.wait(self._next_heartbeat - time.monotonic())

    def _adopt(self) -> None:
        for orphan in orphans(self._spool, self._trouble):
            self._orphan = orphan
            try:
                for path in orphan.batches:
                    self._deliver(orphan.identity, read_records(path, self._trouble))
                    path.unlink(missing_ok=True)
                if orphan.closed:
                    self._push(orphan.identity.push([], closed=True))
                orphan.remove()
            except OSError as error:
                self._trouble.warn("orphan", f"can't send an earlier reporter's spool: {error}.")
        self.caught_up = True

    def _deliver(self, identity: Identity, records: list[bytes]) -> None:
        """Return once each record is stored or set aside. Halving finds those that are refused."""
        if not records:
            return
        body = identity.push(records)
        outcome = self._push(body)
        if isinstance(outcome, wire.Reply):
            if outcome.superseded and identity is self._identity:
                self._trouble.warn(
                    "superseded",
                    f"new records of attempt {identity.attempt} don't count, because their steps "
                    "belong to another launch. Use a new run name; or call end_step, and give all "
                    "ranks the same higher attempt= (or RLVITALS_ATTEMPT).",
                )
        elif len(records) > 1 and outcome.field not in Identity.__struct_fields__:
            self._deliver(identity, records[: len(records) // 2])
            self._deliver(identity, records[len(records) // 2 :])
        elif len(records) == 1 and self._deliver_totals(identity, records[0]):
            self._trouble.lose(
                "slices",
                f"sent records without their slices, which the sidecar refused: {outcome.problem} "
                "Give each label fewer values, and pass sample ids as ids=.",
            )
        else:
            where = self._spool.set_aside(body)
            self._trouble.lose("refused", f"the sidecar refused records: {outcome.problem} {where}")

    def _deliver_totals(self, identity: Identity, record: bytes) -> bool:
        """Too many slices must not cost a step its totals and its end."""
        bare = without_slices(record)
        return bare is not None and isinstance(self._push(identity.push([bare])), wire.Reply)

    def _push(self, body: bytes) -> wire.Reply | Refused:
        """Retry until there is a verdict. Repeats are safe, since each record has its `seq`."""
        while not self._stopped.is_set():
            outcome = self._beat() or self._transport.push(body)
            if not isinstance(outcome, Failed):
                self._failures, self.progressed = 0, time.monotonic()
                return outcome
            self._back_off(outcome)
        raise _StoppedError

    def _beat(self) -> Failed | None:
        """Send a heartbeat if one is due."""
        if time.monotonic() < self._next_heartbeat:
            return None
        outcome = self._transport.push(self._identity.push([]))
        if isinstance(outcome, Failed):
            return outcome
        if isinstance(outcome, wire.Reply):
            wanted = outcome.heartbeat_seconds or HEARTBEAT_SECONDS
            self._heartbeat_seconds = min(max(wanted, 0.05), 3600.0)
        if not self._next_heartbeat:
            self.progressed = time.monotonic()
        self._next_heartbeat = time.monotonic() + self._heartbeat_seconds
        return None

    def _back_off(self, failure: Failed) -> None:
        self._failures += 1
        # One failure is no news: a server may drop an idle connection just as it is used again.
        if self.explained:
            self._trouble.warn(
                failure.kind, f"{failure.problem} Training goes on, and records wait in the spool."
            )
        delay = min(FIRST_RETRY_SECONDS * 2 ** min(self._failures - 1, 20), LONGEST_RETRY_SECONDS)
        deadline = time.monotonic() + delay * self._random.uniform(0.5, 1)
        # Ranks that were all told the same delay should not all come back together.
        self._stopped.wait(failure.retry_after * self._random.uniform(1, 1.2))
        while (left := deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(left, HURRIED_RETRY_SECONDS)) or self.hurried:
                break

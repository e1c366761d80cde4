"""Group commit: the pushes that arrive during one commit share the next, and its disk flush."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent import futures

from rlvitals import wire
from rlvitals_service.errors import DamagedDatabaseError, DiskFullError, UnavailableError
from rlvitals_service.intake import excess, parse
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import AlertSource, ingest

MAX_WAITING_BYTES = 24 * 2**20
"""Beyond this, pushes are refused for now. Reporters keep them, and send them again."""
_BATCH_BYTES, _BATCH_PUSHES = 2 * 2**20, 512
_LINGER_SECONDS = 0.001
_MAX_BLOCKING_SECONDS = 0.1
_BUSY_SECONDS = 0.01  # For this long after a commit, more pushes are likely on their way.

Stored = tuple[wire.Push, wire.Reply]
"""A push that is durable, without its values, and the reply to it."""
_Parsed = tuple[CheckedPush, int, asyncio.Future[Stored]]  # With its share of `waiting_bytes`.

logger = logging.getLogger(__name__)


class Writer:
    """Queues pushes on the event loop, and commits them in batches on a thread of its own.

    Args:
        watched_metrics: Those of the user's own alert rules, which no limit may drop.
        alerts: Finds the alerts that go back to the senders that ask.
    """

    def __init__(
        self,
        database: Database,
        watched_metrics: Iterable[str] = (),
        alerts: AlertSource | None = None,
    ) -> None:
        self._database, self._alerts = database, alerts
        self._main_metrics = excess.BUILT_IN_METRICS.union(watched_metrics)
        self._waiting: deque[tuple[bytes | CheckedPush, int, asyncio.Future[Stored]]] = deque()
        self._thread = futures.ThreadPoolExecutor(1, "writer")
        self._committed_at = float("-inf")
        self._last_batch_size = 0
        self._all_joined = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._outage: str | None = None  # Why the latest commit could not reach the database.
        # The sidecar's own metrics. Only the event loop changes them, so they need no lock.
        self.waiting_bytes = 0
        self.pushes = self.records = self.refusals = self.commits = 0
        self.commit_seconds = 0.0

    @property
    def error(self) -> str | None:
        """Why no push can be stored at present, if that is so."""
        return self._database.full or self._outage

    @property
    def is_busy(self) -> bool:
        """Whether pushes are waiting, being stored, or arriving back to back."""
        return self.waiting_bytes > 0 or time.monotonic() < self._committed_at + _BUSY_SECONDS

    async def store(self, push: bytes | CheckedPush) -> Stored:
        """Return once the push is durable, or raise `wire.PushError` or `UnavailableError`.

        A small body is best given as it came. It is then parsed only when its commit is due, so it
        waits in a fraction of the memory, and refusing it takes no time from those that wait.
        """
        if self.waiting_bytes > MAX_WAITING_BYTES:
            self.refusals += 1
            raise UnavailableError("Pushes are arriving faster than they can be stored.")
        size = len(push) if isinstance(push, bytes) else push.size
        stored: asyncio.Future[Stored] = asyncio.get_running_loop().create_future()
        self._waiting.append((push, size, stored))
        self.waiting_bytes += size
        if len(self._waiting) >= self._last_batch_size:
            self._all_joined.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await stored

    def probe(self) -> None:
        """After a failed commit, find out whether writing works again. No push may come to tell."""
        if self._outage is not None:
            with self._database.write() as tx:
                tx.new_id()
            self._outage = None

    async def _drain(self) -> None:
        """Commit batch after batch until no push is waiting."""
        while self._waiting:
            await self._linger()
            if batch := self._take_batch():
                await self._store_batch(batch)

    async def _linger(self) -> None:
        """A commit costs as much as several pushes, so give more of them a moment to join it.

        The wait ends once there are as many as last time, so a lone sender never waits.
        """
        if len(self._waiting) >= self._last_batch_size:
            await asyncio.sleep(0)  # Lets the last batch's replies go out first.
            return
        self._all_joined = joined = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, joined.set)
        await joined.wait()
        timer.cancel()

    def _take_batch(self) -> list[_Parsed]:
        """Parse the pushes that have waited longest. One that is faulty is answered at once."""
        batch: list[_Parsed] = []
        taken = parsed_bytes = 0
        while self._waiting and taken < _BATCH_PUSHES and parsed_bytes < _BATCH_BYTES:
            push, size, stored = self._waiting.popleft()
            taken += 1
            try:
                checked = parse.parse_push(push) if isinstance(push, bytes) else push
            except Exception as error:
                self.waiting_bytes -= size
                parsed_bytes += size
                if not stored.cancelled():
                    stored.set_exception(error)
            else:
                checked.main_metrics = self._main_metrics
                batch.append((checked, size, stored))
                # Slices compress well, so their stored size says little of the work to parse them.
                parsed_bytes += max(size, checked.size)
        return batch

    async def _store_batch(self, batch: Sequence[_Parsed]) -> None:
        outcomes = await self._commit_on_thread([checked for checked, _, _ in batch])
        self._last_batch_size, self._committed_at = len(batch), time.monotonic()
        for (checked, size, stored), outcome in zip(batch, outcomes, strict=True):
            self.waiting_bytes -= size
            if stored.cancelled():
                continue
            if isinstance(outcome, Exception):
                stored.set_exception(outcome)
            else:
                stored.set_result((checked.push, outcome))

    async def _commit_on_thread(
        self, batch: Sequence[CheckedPush]
    ) -> Sequence[wire.Reply | Exception]:
        began = time.monotonic()
        commit = self._thread.submit(self._commit, batch)
        # Block the event loop on purpose, for as long as a usual commit takes. The driver releases
        # the GIL at every row, so receiving more pushes meanwhile would slow both down.
        futures.wait([commit], _MAX_BLOCKING_SECONDS)
        outcomes = commit.result() if commit.done() else await asyncio.wrap_future(commit)
        self._count(outcomes, time.monotonic() - began)
        return outcomes

    def _count(self, outcomes: Sequence[wire.Reply | Exception], seconds: float) -> None:
        stored = [outcome.accepted for outcome in outcomes if isinstance(outcome, wire.Reply)]
        self.pushes += len(stored)
        self.records += sum(stored)
        self.refusals += len(outcomes) - len(stored)
        self.commits += 1
        self.commit_seconds += seconds

    def _commit(self, batch: Sequence[CheckedPush]) -> Sequence[wire.Reply | Exception]:
        if full := self._database.full:  # Whatever room is left is for deleting a run.
            return [DiskFullError(full) for _ in batch]
        try:
            with self._database.write() as tx:
                outcomes = ingest(tx, batch, time.time(), self._alerts)
        except Exception as error:
            if isinstance(error, UnavailableError) and not isinstance(error, DamagedDatabaseError):
                if self._outage is None:
                    logger.error("Refusing pushes, which reporters keep and send again. %s", error)
                self._outage = None if isinstance(error, DiskFullError) else str(error)
                return [type(error)(str(error)) for _ in batch]
            if len(batch) == 1:
                return [error]
            # One push must not fail the others that happened to share its commit.
            return [outcome for push in batch for outcome in self._commit([push])]
        self._outage = None
        return outcomes

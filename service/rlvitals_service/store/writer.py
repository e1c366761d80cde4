"""Group commit: the pushes that arrive during one commit share the next, and its disk flush."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from concurrent import futures

from rlvitals import wire
from rlvitals_service.errors import UnavailableError
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import ingest

MAX_WAITING_BYTES = 16 * 2**20
_BATCH_BYTES = 2 * 2**20
_STAND_ASIDE_SECONDS = 0.1
_BUSY_SECONDS = 0.01
_GAP_SECONDS, _GATHER_SECONDS = 0.0002, 0.04

logger = logging.getLogger(__name__)


class Writer:
    """Stores pushes for the event loop's requests."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[tuple[CheckedPush, asyncio.Future[wire.Reply]]] = deque()
        self._thread = futures.ThreadPoolExecutor(1, "writer")
        self._pushed_at = float("-inf")
        self._last_senders: set[tuple[str, str, int]] = set()
        self._expected = 0
        self._task: asyncio.Task[None] | None = None
        self.error: str | None = None
        """Why the latest commit failed, if it did."""
        # Only the event loop changes these, so they need no lock.
        self.waiting_bytes = 0
        self.pushes = self.records = self.refusals = self.commits = 0
        self.commit_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether pushes are waiting, being stored, or arriving back to back."""
        return self.waiting_bytes > 0 or time.monotonic() < self._pushed_at + _BUSY_SECONDS

    async def store(self, checked: CheckedPush) -> wire.Reply:
        """Return once the push is durable."""
        if self.waiting_bytes > MAX_WAITING_BYTES:
            self.refusals += 1
            raise UnavailableError("Pushes are arriving faster than they can be stored.")
        reply: asyncio.Future[wire.Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((checked, reply))
        self.waiting_bytes += checked.size
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await reply

    def probe(self) -> None:
        """After a failed commit, find out whether writing works again. No push may come to tell."""
        if self.error is not None:
            with self._database.write() as tx:
                tx.new_id()
            self.error = None

    async def _drain(self) -> None:
        while self._waiting:
            await self._gather()
            batch, size = [], 0
            while self._waiting and size < _BATCH_BYTES:
                batch.append(self._waiting.popleft())
                size += batch[-1][0].size
            senders = {(each.push.run, each.push.role, each.push.rank) for each, _ in batch}
            self._expected, self._last_senders = len(senders | self._last_senders), senders
            began = time.monotonic()
            commit = self._thread.submit(self._commit, [push for push, _ in batch])
            # Stand aside for a usual commit. The driver gives up the interpreter at every row, so
            # parsing meanwhile would slow both down. A slow commit blocks the loop only this long.
            futures.wait([commit], _STAND_ASIDE_SECONDS)
            outcomes = commit.result() if commit.done() else await asyncio.wrap_future(commit)
            self._count(outcomes, time.monotonic() - began)
            self.waiting_bytes -= size
            self._pushed_at = time.monotonic()
            for (_, reply), outcome in zip(batch, outcomes, strict=True):
                if reply.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    reply.set_exception(outcome)
                else:
                    reply.set_result(outcome)

    async def _gather(self) -> None:
        """Under load, wait while pushes keep coming: a commit costs as much as several of them.

        A sender has one push under way at a time, so stop once the last two commits' are all here.
        """
        began = arrived_at = time.monotonic()
        gap = _GAP_SECONDS if began < self._pushed_at + _BUSY_SECONDS else 0.0
        while True:
            count = len(self._waiting)
            await asyncio.sleep(0)
            now = time.monotonic()
            arrived_at = now if len(self._waiting) > count else arrived_at
            are_here = len(self._waiting) >= self._expected
            if are_here or now > arrived_at + gap or now > began + _GATHER_SECONDS:
                return

    def _count(self, outcomes: Sequence[wire.Reply | Exception], seconds: float) -> None:
        stored = [outcome.accepted for outcome in outcomes if isinstance(outcome, wire.Reply)]
        self.pushes += len(stored)
        self.records += sum(stored)
        self.refusals += len(outcomes) - len(stored)
        self.commits += 1
        self.commit_seconds += seconds

    def _commit(self, batch: Sequence[CheckedPush]) -> Sequence[wire.Reply | Exception]:
        try:
            with self._database.write() as tx:
                outcomes = ingest(tx, batch, time.time())
        except UnavailableError as error:
            if self.error is None:
                logger.error("Refusing pushes, which reporters keep and send again. %s", error)
            self.error = str(error)
            return [UnavailableError(self.error) for _ in batch]
        except Exception as error:
            if len(batch) == 1:
                return [error]
            # One push must not fail the others that happened to share its commit.
            return [outcome for push in batch for outcome in self._commit([push])]
        self.error = None
        return outcomes

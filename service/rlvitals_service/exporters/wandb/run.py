"""Exporting one run: reading its log, writing the rows, and saving how far W&B has them."""

import time
from contextlib import suppress

from rlvitals_service.exporters.wandb.progress import Plan, Row
from rlvitals_service.exporters.wandb.sdk import Notice, Session, WandbClient
from rlvitals_service.settings import Settings
from rlvitals_service.store import log, runs, streams
from rlvitals_service.store.database import Database, Transaction

PLAN_KEY = "plan"

_BATCH = 64
# A session ends at either limit, which bounds what a crash repeats and what `finish` must upload.
_SESSION_SECONDS = 3600.0
_SESSION_ROWS = 5000


class RunExport:
    """One run's export, used by one thread at a time.

    The SDK acknowledges nothing but `finish`, so the plan is saved only while no session is open.
    """

    def __init__(
        self,
        run: str,
        database: Database,
        follower: log.Follower,
        client: WandbClient,
        settings: Settings,
    ) -> None:
        self.run = run
        self._database = database
        self._follower = follower
        self._client = client
        self._stale_after = settings.stale_after
        self._plan: Plan | None = None
        self._created_at: float | None = None
        self._session: Session | None = None
        self._unsaved = False

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def is_settled(self) -> bool:
        """Whether there is nothing to do until the run's log grows."""
        return not (self._session or self._unsaved or (self._plan and self._plan.waiting))

    def advance(self) -> bool:
        """Export the next stretch of the log. Return whether there is more."""
        now = time.time()
        with self._database.read() as tx:
            found = streams.of_run(tx, self.run)
            created_at = min(found, key=lambda stream: stream.id).created_at if found else None
            if self._plan is None:
                self._plan = self._follower.load(tx, self.run, PLAN_KEY, Plan) or Plan()
                self._created_at = created_at
            plan = self._plan
            changes = log.read_streams(tx, [stream.id for stream in found], plan.position, _BATCH)
            active = bool(found) and self._is_active(tx, found, now)
        if created_at is None or created_at != self._created_at:  # The run was deleted.
            self._plan, self._unsaved = None, False
            self.checkpoint()
            return bool(found)

        self._write_ready(plan, created_at)  # First, so that rows don't pile up in an outage.
        for change in changes:
            plan.take(change, self._stale_after)
            self._unsaved = True
        more = len(changes) == _BATCH
        if not more:
            plan.release(closed_by=now - self._stale_after)
        self._write_ready(plan, created_at)
        if self._session is None or self._is_spent(self._session) or not (active or more):
            self.checkpoint()
        return more

    def alert(self, notice: Notice) -> None:
        """Raise an alert in the current W&B run, and finish that to be sure of it."""
        if self._plan is None or self._created_at is None:
            self._client.alert(notice)
            return
        try:
            self._session_for(self._plan.generation, self._created_at).alert(notice)
        finally:
            self.checkpoint()

    def checkpoint(self) -> None:
        """Finish the W&B run, and save the plan."""
        session, self._session = self._session, None
        if session:
            try:
                session.finish()
            except Exception:
                self._plan, self._unsaved = None, False  # Any row may be lost, so write all again.
                raise
        if self._unsaved:
            with self._database.write() as tx:
                if streams.of_run(tx, self.run):
                    self._follower.save(tx, self.run, PLAN_KEY, self._plan)
            self._unsaved = False

    def _write_ready(self, plan: Plan, created_at: float) -> None:
        while plan.ready:
            self._write(plan.ready[0], created_at)
            del plan.ready[0]

    def _session_for(self, generation: int, created_at: float) -> Session:
        if self._session and self._session.generation != generation:
            self.checkpoint()
        self._unsaved = True
        if self._session is None:
            self._session = self._client.open(self.run, created_at, generation)
        return self._session

    def _write(self, row: Row, created_at: float) -> None:
        session = self._session_for(row.generation, created_at)
        try:
            session.write(row)
        except Exception:
            with suppress(Exception):  # The first failure is the one to report.
                self.checkpoint()
            raise

    def _is_active(self, tx: Transaction, found: list[streams.Stream], now: float) -> bool:
        return runs.describe(tx, found, now - self._stale_after)[0].state == "running"

    def _is_spent(self, session: Session) -> bool:
        age = time.monotonic() - session.opened_at
        return (
            age >= _SESSION_SECONDS or session.rows >= _SESSION_ROWS or self._client.needs_restart
        )

"""The queue of notifications in the database, and delivering it to each receiver.

A notification is queued in the transaction that changes its alerts, and removed only after the
receiver has taken it. So a crash may repeat a notification, but never loses one.
"""

import logging
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from rlvitals.http import Backoff
from rlvitals_service.alerts import storage
from rlvitals_service.alerts.model import SEVERITIES, Notification
from rlvitals_service.errors import UnavailableError
from rlvitals_service.notify.receiver import DeliveryError, Receiver, RunDeliveryError
from rlvitals_service.store import log, schema, streams
from rlvitals_service.store.database import Database, Transaction, Upsert, matching

T = TypeVar("T")

_ABANDONED_SECONDS = 86_400.0  # A run that is silent for this long has no active incident.

_outbox = schema.outbox
_ADD = Upsert(_outbox)
_OLDEST = (
    sa.select(_outbox.c.id, _outbox.c.data)
    .where(matching(_outbox, "receiver"), _outbox.c.id >= sa.bindparam("first"))
    .order_by(_outbox.c.id)
    .limit(1)
)
_OLDEST_BY_RUN = (
    sa.select(_outbox.c.run, sa.func.min(_outbox.c.id))
    .where(matching(_outbox, "receiver"))
    .group_by(_outbox.c.run)
)
_REMOVE = sa.delete(_outbox).where(matching(_outbox, "id"))
_COUNT: Any = sa.func.count()
_PENDING = sa.select(_outbox.c.receiver, _COUNT).group_by(_outbox.c.receiver)
_notified_by_incident = log.Follower("outbox")  # The names of the receivers that know of each one.

logger = logging.getLogger(__name__)


def enqueue(receivers: Sequence[Receiver], tx: Transaction, notification: Notification) -> None:
    """Queue a notification for the receivers that should get it.

    A receiver is told of an incident when that reaches its `min_severity`, and again whenever there
    is a `reason` to. It is told of the end only if it was told of the beginning.
    """
    run, key = notification.run, str(notification.incident)
    told = _notified_by_incident.load(tx, run, key, list[str]) or []
    if notification.state == "firing":
        level = SEVERITIES.index(notification.severity)
        due = [each for each in receivers if notification.reason or each.name not in told]
        names = [each.name for each in due if level >= SEVERITIES.index(each.min_severity)]
        if names:
            _notified_by_incident.save(tx, run, key, sorted({*told, *names}))
    else:
        names = told
        _notified_by_incident.forget(tx, run, key)
    data = msgspec.msgpack.encode(notification)
    for name in names:
        tx.run(_ADD, id=tx.new_id(), receiver=name, run=run, data=data)


def pending(tx: Transaction) -> dict[str, int]:
    """How many notifications wait for each receiver."""
    return dict(tx.rows(_PENDING))


class _DatabaseIncidentStore:
    """One receiver's `IncidentStore`. No transaction stays open while the receiver posts."""

    def __init__(self, database: Database, receiver: Receiver) -> None:
        self._database = database
        self._state = log.Follower(f"{receiver.type}:{receiver.name}")

    def load(self, notification: Notification, kind: type[T]) -> T | None:
        with self._database.read() as tx:
            return self._state.load(tx, notification.run, str(notification.incident), kind)

    def load_all(self, kind: type[T]) -> list[T]:
        with self._database.read() as tx:
            return list(self._state.load_all(tx, kind).values())

    def save(self, tx: Transaction, notification: Notification, state: msgspec.Struct) -> None:
        self._state.save(tx, notification.run, str(notification.incident), state)

    def forget(self, notifications: Iterable[Notification]) -> None:
        with self._database.write() as tx:
            for each in notifications:
                self._state.forget(tx, each.run, str(each.incident))

    def active_incidents(self) -> set[int]:
        now = time.time()
        with self._database.read() as tx:
            runs = set(streams.runs_heard_since(tx, now - _ABANDONED_SECONDS))
            return {
                alert.incident
                for alert in storage.firing(tx)
                if alert.run in runs and alert.severity != "info" and not alert.is_muted(now)
            }


@dataclass
class _Retry:
    """The back-off after a failure, of a whole receiver or of one run's notifications.

    Attributes:
        refused: The row that is being refused, and since when.
    """

    error: str | None = None
    resume_at: float = 0.0
    refused: tuple[int, float] | None = None
    backoff: Backoff = field(default_factory=lambda: Backoff(first=1.0, longest=60.0))

    @property
    def is_waiting(self) -> bool:
        return time.monotonic() < self.resume_at

    def back_off(self, at_least: float = 0.0) -> None:
        self.resume_at = time.monotonic() + max(self.backoff.next_delay(), at_least)

    def should_give_up(self, row_id: int, error: DeliveryError) -> bool:
        """Whether the row has been refused for long enough. An outage restarts that clock."""
        now = time.monotonic()
        since = self.refused[1] if self.refused and self.refused[0] == row_id else now
        self.refused = (row_id, since) if error.give_up_after < math.inf else None
        return now - since >= error.give_up_after


class Courier:
    """Delivers one receiver's notifications, oldest first. Run `turn` in a `Worker`.

    After a `RunDeliveryError`, only that run's notifications wait. The receiver's failures are in
    `error` and `failures`. Only the database's are raised.
    """

    def __init__(self, database: Database, receiver: Receiver) -> None:
        self.receiver = receiver
        self.failures = 0
        self.deliveries = 0
        self._database = database
        self._incidents = _DatabaseIncidentStore(database, receiver)
        self._retry = _Retry()
        self._retry_by_run: dict[str, _Retry] = {}

    @property
    def error(self) -> str | None:
        retries = [self._retry, *self._retry_by_run.values()]
        return next((each.error for each in retries if each.error), None)

    def turn(self) -> bool:
        """Deliver or drop at most one notification. Return whether another may be waiting."""
        if self._retry.is_waiting:
            return False
        try:
            if self.receiver.resend(self._incidents):
                self._succeed()
            return self._deliver_oldest()
        except UnavailableError:
            # On a full disk a delivered row can't be removed, and would be sent at every turn.
            self._retry.back_off()
            raise
        except Exception as error:
            self._fail(self._retry, DeliveryError.of(error))
            return False

    def _deliver_oldest(self) -> bool:
        with self._database.read() as tx:
            first = self._first_due(tx) if self._retry_by_run else 0
            rows = (
                [] if first is None else tx.rows(_OLDEST, receiver=self.receiver.name, first=first)
            )
        if not rows:
            return False
        [(row_id, data)] = rows
        notification = msgspec.msgpack.decode(data, type=Notification)
        try:
            state = self.receiver.deliver(notification, self._incidents)
        except DeliveryError as error:
            retry = self._retry
            if isinstance(error, RunDeliveryError):
                retry = self._retry_by_run.setdefault(notification.run, _Retry())
            if retry.should_give_up(row_id, error):
                self._drop(row_id, notification, error)
            else:
                self._fail(retry, error)
            return not self._retry.is_waiting
        with self._database.write() as tx:
            # The row is already gone if its run was deleted meanwhile. Then nothing is kept.
            if tx.run(_REMOVE, id=row_id) and state is not None:
                self._incidents.save(tx, notification, state)
        self._succeed(notification.run)
        return True

    def _first_due(self, tx: Transaction) -> int | None:
        """The id of the oldest row whose run is not waiting. Forgets runs that have no row left."""
        oldest: dict[str, int] = dict(tx.rows(_OLDEST_BY_RUN, receiver=self.receiver.name))
        retries = {run: retry for run, retry in self._retry_by_run.items() if run in oldest}
        self._retry_by_run = retries
        waiting = {run for run, retry in retries.items() if retry.is_waiting}
        return min((row_id for run, row_id in oldest.items() if run not in waiting), default=None)

    def _drop(self, row_id: int, notification: Notification, error: DeliveryError) -> None:
        with self._database.write() as tx:
            tx.run(_REMOVE, id=row_id)
        self.failures += 1
        self._retry.error = (
            f"The receiver {self.receiver.name} {error} Its notification of incident "
            f"{notification.incident} was dropped."
        )
        logger.error("%s", self._retry.error)

    def _succeed(self, run: str | None = None) -> None:
        self.deliveries += 1
        was_failing = self.error is not None
        self._retry.error = None
        self._retry.backoff.reset()
        if run is not None:
            self._retry_by_run.pop(run, None)
        if was_failing and self.error is None:
            logger.info("The receiver %s works again.", self.receiver.name)

    def _fail(self, retry: _Retry, error: DeliveryError) -> None:
        problem = f"The receiver {self.receiver.name} {error}"
        if problem != retry.error:
            logger.error("%s It will be tried again.", problem)
        retry.error = problem
        self.failures += 1
        retry.back_off(error.retry_after)

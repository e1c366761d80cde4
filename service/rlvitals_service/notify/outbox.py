"""The queue of notifications in the database, and emptying it into each receiver."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from rlvitals_service.alerts.model import SEVERITIES, Notification
from rlvitals_service.errors import UnavailableError
from rlvitals_service.notify.receiver import DeliveryError, Receiver
from rlvitals_service.store import log, schema
from rlvitals_service.store.database import Database, Transaction, Upsert, matching

_MAX_BACKOFF = 60.0

_outbox = schema.outbox
_ADD = Upsert(_outbox)
_OLDEST = (
    sa.select(_outbox.c.id, _outbox.c.data)
    .where(matching(_outbox, "receiver"))
    .order_by(_outbox.c.id)
    .limit(1)
)
_REMOVE = sa.delete(_outbox).where(matching(_outbox, "id"))
_COUNT: Any = sa.func.count()
_PENDING = sa.select(_outbox.c.receiver, _COUNT).group_by(_outbox.c.receiver)
_told = log.Follower("outbox")

logger = logging.getLogger(__name__)


def enqueue(receivers: Sequence[Receiver], tx: Transaction, notification: Notification) -> None:
    """A receiver hears of an incident once, when it is severe enough, and then of its end."""
    run, key = notification.run, str(notification.incident)
    told = _told.load(tx, run, key, list[str]) or []
    if notification.state == "firing":
        level = SEVERITIES.index(notification.severity)
        untold = [each for each in receivers if each.name not in told]
        names = [r.name for r in untold if level >= SEVERITIES.index(r.min_severity)]
        if names:
            _told.save(tx, run, key, told + names)
    else:
        names = told
        _told.forget(tx, run, key)
    data = msgspec.msgpack.encode(notification)
    for name in names:
        tx.run(_ADD, id=tx.new_id(), receiver=name, run=run, data=data)


def pending(tx: Transaction) -> dict[str, int]:
    return dict(tx.rows(_PENDING))


class Courier:
    """Takes one receiver's notifications to it, oldest first. Run `turn` in a `Worker`.

    The receiver's failures are in `error` and `failures`. Only the database's are raised.
    """

    def __init__(self, database: Database, receiver: Receiver) -> None:
        self.receiver = receiver
        self.error: str | None = None
        self.failures = 0
        self.deliveries = 0
        self._database = database
        self._pause = 0.0
        self._resume_at = 0.0
        self._doubted_since: dict[int, float] = {}

    def turn(self) -> bool:
        if time.monotonic() < self._resume_at:
            return False
        try:
            if self.receiver.refresh(self._database):
                self.deliveries += 1
                self._succeed()
            return self._deliver_oldest()
        except UnavailableError:
            self._back_off()  # Or a full disk would repeat a message as fast as the worker turns.
            raise
        except Exception as error:
            self._fail(DeliveryError.of(error))
            return False

    def _deliver_oldest(self) -> bool:
        with self._database.read() as tx:
            rows = tx.rows(_OLDEST, receiver=self.receiver.name)
        if not rows:
            return False
        [(row_id, data)] = rows
        notification = msgspec.msgpack.decode(data, type=Notification)
        try:
            self.receiver.deliver(notification, self._database)
        except DeliveryError as error:
            if not self._is_hopeless(row_id, error):
                raise
            self._drop(row_id, notification, error)
            return True
        with self._database.write() as tx:
            if tx.run(_REMOVE, id=row_id):  # It is gone if its run was deleted meanwhile.
                self.receiver.remember(notification, tx)
        self.deliveries += 1
        self._succeed()
        return True

    def _is_hopeless(self, row_id: int, error: DeliveryError) -> bool:
        """An outage uses up none of the patience that a refusal gets."""
        now = time.monotonic()
        since = self._doubted_since.get(row_id, now)
        self._doubted_since = {row_id: since} if error.patience < float("inf") else {}
        return now - since >= error.patience

    def _drop(self, row_id: int, notification: Notification, error: DeliveryError) -> None:
        with self._database.write() as tx:
            tx.run(_REMOVE, id=row_id)
        self.failures += 1
        self.error = (
            f"The receiver {self.receiver.name} {error} Its notification of incident "
            f"{notification.incident} was dropped."
        )
        logger.error("%s", self.error)

    def _succeed(self) -> None:
        if self.error is not None:
            logger.info("The receiver %s works again.", self.receiver.name)
        self.error, self._pause = None, 0.0

    def _fail(self, error: DeliveryError) -> None:
        problem = f"The receiver {self.receiver.name} {error}"
        if problem != self.error:
            logger.error("%s It will be tried again.", problem)
        self.error = problem
        self.failures += 1
        self._back_off(error.retry_after)

    def _back_off(self, at_least: float = 0.0) -> None:
        self._pause = min(_MAX_BACKOFF, 2 * self._pause or 1.0)
        self._resume_at = time.monotonic() + max(self._pause, at_least)

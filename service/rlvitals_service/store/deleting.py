"""Deleting a run: its name and alerts at once, and its other rows a few at a time.

Removing millions of rows in one transaction would hold up every other run's pushes.
"""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals import wire
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Database, Transaction, matching
from rlvitals_service.store.log import Follower

ROWS_PER_TURN = 2000
_ROW_WEIGHTS = {schema.samples: 10, schema.responses: 10, schema.configs: 10}  # Large rows.
_DELETED_SENDERS = Follower("deleted")  # Holds when each sender of a deleted run had started.
_STARTED = "started"

_tables = schema.metadata.tables.values()
_DELETE_BY_RUN = [
    sa.delete(table).where(matching(table, "run")) for table in _tables if "run" in table.c
]
_STARTS = sa.select(schema.senders.c.started).where(matching(schema.senders, "stream"))
_QUEUE_STREAM = sa.insert(schema.deleted)
_NEXT_QUEUED = sa.select(schema.deleted.c.id).limit(1)
_DEQUEUE_STREAM = sa.delete(schema.deleted).where(matching(schema.deleted, "id"))


def _delete_some(table: sa.Table) -> sa.Delete:
    some = sa.select(*table.primary_key).where(matching(table, "stream")).limit(bindparam("rows"))
    return sa.delete(table).where(sa.tuple_(*table.primary_key).in_(some))


_DELETE_SOME_BY_STREAM = {table: _delete_some(table) for table in _tables if "stream" in table.c}


def delete(tx: Transaction, run: str) -> None:
    """Make a run vanish, and leave the rows of its streams for `purge`."""
    ids = [stream.id for stream in streams.of_run(tx, run)]
    starts = _deleted_starts(tx, run)
    starts.update(started for each in ids for (started,) in tx.rows(_STARTS, stream=each))
    tx.run_many(_QUEUE_STREAM, [{"id": each} for each in ids])
    for statement in _DELETE_BY_RUN:
        tx.run(statement, run=run)
    _DELETED_SENDERS.save(tx, run, _STARTED, starts)


def stays_deleted(tx: Transaction, run: str, role: str, pushes: Collection[CheckedPush]) -> bool:
    """Whether these pushes are only the heartbeats and closes of a deleted run's senders.

    Those would bring it back empty. A push with values does start a new run, so that none is lost.
    """
    if any(checked.metrics for checked in pushes):
        return False
    starts = _deleted_starts(tx, run)
    were_deleted = all((checked.push.started or 0.0) in starts for checked in pushes)
    return were_deleted and streams.find(tx, run, role) is None


def was_deleted(tx: Transaction, push: wire.Push) -> bool:
    """Whether the push is from a process that had sent to a deleted run of its name."""
    return (push.started or 0.0) in _deleted_starts(tx, push.run)


def _deleted_starts(tx: Transaction, run: str) -> set[float]:
    return _DELETED_SENDERS.load(tx, run, _STARTED, set[float]) or set()


def is_purging(database: Database) -> bool:
    with database.read() as tx:
        return tx.value(_NEXT_QUEUED) is not None


def purge(database: Database, rows: int = ROWS_PER_TURN) -> bool:
    """Remove some rows of a deleted run. Return whether there was one."""
    with database.read() as tx:
        if (stream := tx.value(_NEXT_QUEUED)) is None:
            return False
    with database.write() as tx:
        removed = sum(
            tx.run(statement, stream=stream, rows=max(1, rows // _ROW_WEIGHTS.get(table, 1)))
            for table, statement in _DELETE_SOME_BY_STREAM.items()
        )
        if not removed:
            tx.run(_DEQUEUE_STREAM, id=stream)
    return True

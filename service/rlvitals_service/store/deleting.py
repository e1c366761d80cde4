"""Deleting a run: its name and alerts at once, and its other rows a few at a time.

Removing millions of rows in one transaction would hold up every other run's pushes.
"""

import sqlalchemy as sa

from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Database, Transaction, matching

_ROWS_PER_TURN = 2000

_tables = schema.metadata.tables.values()
_DELETE_BY_RUN = [
    sa.delete(table).where(matching(table, "run")) for table in _tables if "run" in table.c
]
_QUEUE_STREAM = sa.insert(schema.deleted)
_NEXT_QUEUED = sa.select(schema.deleted.c.id).limit(1)
_DEQUEUE_STREAM = sa.delete(schema.deleted).where(matching(schema.deleted, "id"))


def _delete_some(table: sa.Table) -> sa.Delete:
    some = sa.select(*table.primary_key).where(matching(table, "stream")).limit(_ROWS_PER_TURN)
    return sa.delete(table).where(sa.tuple_(*table.primary_key).in_(some))


_DELETE_SOME_BY_STREAM = [_delete_some(table) for table in _tables if "stream" in table.c]


def delete(tx: Transaction, run: str) -> None:
    """Make a run vanish, and leave the rows of its streams for `purge`."""
    tx.run_many(_QUEUE_STREAM, [{"id": stream.id} for stream in streams.of_run(tx, run)])
    for statement in _DELETE_BY_RUN:
        tx.run(statement, run=run)


def purge(database: Database) -> bool:
    """Remove some rows of a deleted run. Return whether there was one."""
    with database.read() as tx:
        if (stream := tx.value(_NEXT_QUEUED)) is None:
            return False
    with database.write() as tx:
        if not sum(tx.run(statement, stream=stream) for statement in _DELETE_SOME_BY_STREAM):
            tx.run(_DEQUEUE_STREAM, id=stream)
    return True

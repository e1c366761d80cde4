"""Deleting a run: its name and alerts at once, and its bulk a little at a time."""

import sqlalchemy as sa

from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Database, Transaction, matching

_BATCH = 2000

_tables = schema.metadata.tables.values()
_BY_RUN = [sa.delete(t).where(matching(t, "run")) for t in _tables if "run" in t.c]
_MARK = sa.insert(schema.deleted)
_MARKED = sa.select(schema.deleted.c.id).limit(1)
_UNMARK = sa.delete(schema.deleted).where(matching(schema.deleted, "id"))


def _some_rows(table: sa.Table) -> sa.Delete:
    some = sa.select(*table.primary_key).where(matching(table, "stream")).limit(_BATCH)
    return sa.delete(table).where(sa.tuple_(*table.primary_key).in_(some))


_BY_STREAM = [_some_rows(table) for table in _tables if "stream" in table.c]


def delete(tx: Transaction, run: str) -> None:
    tx.run_many(_MARK, [{"id": stream.id} for stream in streams.of_run(tx, run)])
    for statement in _BY_RUN:
        tx.run(statement, run=run)


def purge(database: Database) -> bool:
    """Remove some rows of a deleted run. Return whether there was one."""
    with database.read() as tx:
        if (stream := tx.value(_MARKED)) is None:
            return False
    with database.write() as tx:
        if not sum(tx.run(statement, stream=stream) for statement in _BY_STREAM):
            tx.run(_UNMARK, id=stream)
    return True

"""Copying a whole store from one snapshot: a backup, or a move to another database."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from rlvitals.errors import SetupError
from rlvitals_service.store import schema
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.store.lease import LEASE_COUNTER

_PAGE_ROWS = 500
_PAGE_RESPONSES = 32  # One can be half a megabyte.


def copy(source: Database, target: Database) -> None:
    """Copy everything or nothing into an empty `target`."""
    with source.read() as reading, target.write() as writing:
        clear_target(writing)
        for table in schema.metadata.tables.values():
            insert = sa.insert(table)
            for rows in _pages(reading, table):
                writing.run_many(insert, rows)
        writing.set_counter(LEASE_COUNTER, 0)  # The source's leader does not lead the copy.


def clear_target(writing: Transaction) -> None:
    """Make a new database ready for a copy, and refuse one that is in use."""
    if writing.counter("id"):
        raise SetupError("The target already holds rlvitals data. Give an empty one.")
    if writing.counter(LEASE_COUNTER):
        raise SetupError("A sidecar is using the target. Stop it first.")
    writing.run(sa.delete(schema.counters))


def _pages(tx: Transaction, table: sa.Table) -> Iterator[list[dict[str, Any]]]:
    """A table's rows, a page at a time in the order of its key, so that memory stays small."""
    key, names = list(table.primary_key), table.c.keys()
    flag_columns = [column.name for column in table.c if isinstance(column.type, sa.Boolean)]
    # SQLite returns a flag as 0 or 1, which PostgreSQL would refuse, so flags are converted below.
    size = _PAGE_RESPONSES if table is schema.responses else _PAGE_ROWS
    first_page = sa.select(table).order_by(*key).limit(size)
    next_page = first_page.where(
        sa.tuple_(*key) > sa.tuple_(*(sa.bindparam(each.name) for each in key))
    )
    found = tx.rows(first_page)
    while found:
        rows = [dict(zip(names, row, strict=True)) for row in found]
        yield [row | {name: bool(row[name]) for name in flag_columns} for row in rows]
        found = tx.rows(next_page, **{column.name: rows[-1][column.name] for column in key})

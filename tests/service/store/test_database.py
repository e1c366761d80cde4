from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from rlvitals.errors import SetupError
from rlvitals_service.store import database, migrations, schema


def test_the_migrations_build_the_declared_schema(store):
    with store.database.engine.connect() as connection:
        options = {"version_table": migrations.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []


def test_a_database_from_a_newer_release_is_refused(store):
    with store.database.engine.connect() as connection:
        connection.exec_driver_sql(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(SetupError, match=r"newer rlvitals.*Upgrade"):
        store.reopen()


def test_a_failed_transaction_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.database.write() as tx:
        tx.set_counter("x", 1)
        raise ZeroDivisionError
    with store.database.read() as tx:
        assert tx.counter("x") == 0


def test_a_push_is_stored_while_readers_hold_all_their_connections(store):
    with ExitStack() as readers:
        for _ in range(database._READERS):
            readers.enter_context(store.database.read()).counter("id")
        assert store.step(1, {"a": 1}).accepted == 1


COUNTERS = sa.select(schema.counters.c.value).where(schema.counters.c.name.like("n%"))


def test_scans_nest_and_an_unfinished_one_keeps_no_snapshot(store):
    with store.database.write() as tx:
        for number in range(256):
            tx.set_counter(f"n{number}", number)
    with store.database.read() as tx:
        unfinished = tx.scan(COUNTERS)
        next(unfinished)
        assert sorted(tx.scan(COUNTERS)) == [(number,) for number in range(256)]
        if not store.database.is_sqlite:
            names = sa.select(sa.column("name")).select_from(sa.table("pg_cursors"))
            assert [name for (name,) in tx.rows(names) if name] == ["scan_1"]
    with store.database.write() as tx:
        tx.set_counter("later", 1)
    with store.database.read() as tx:
        assert tx.counter("later") == 1

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from rlvitals.errors import SetupError
from rlvitals_service.store import migrations, schema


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

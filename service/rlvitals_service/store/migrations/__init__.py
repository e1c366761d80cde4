"""Alembic migrations, which run whenever a database is opened."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from rlvitals.errors import SetupError

VERSION_TABLE = "rlvitals_version"


def upgrade(connection: sa.Connection) -> None:
    """Bring the schema up to date, inside the caller's transaction."""
    config, _ = _inspect(connection)
    command.upgrade(config, "head")


def require_current(connection: sa.Connection) -> None:
    if not _inspect(connection)[1]:
        raise SetupError(
            "This database is empty, or from an older rlvitals. Use the release that serves it, "
            "or serve it once with this one."
        )


def _inspect(connection: sa.Connection) -> tuple[Config, bool]:
    """Alembic's configuration, and whether the schema is this release's."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found = context.get_current_revision()
    if found is not None and found not in known:
        raise SetupError(
            f"This database has format {found}, from a newer rlvitals than this one "
            f"(format {max(known)}). Upgrade rlvitals. The database was not changed."
        )
    return config, found == max(known)

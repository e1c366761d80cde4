"""The commands that copy the database: `backup` and `migrate`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rlvitals.errors import SetupError
from rlvitals_service.cli.serve import Config, DatabaseUrl, DataDir
from rlvitals_service.errors import UnavailableError


def backup(
    folder: Annotated[Path, typer.Argument(help="A new folder, which `--data-dir` can serve.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    config: Config = None,
    salvage: Annotated[
        bool,
        typer.Option(
            "--salvage", help="Leave out the damaged parts of a stopped sidecar's SQLite database."
        ),
    ] = False,
) -> None:
    """Take a consistent copy of the database, while the sidecar goes on serving."""
    runs = _copy(config, data_dir, database_url, folder.expanduser(), None, salvage)
    print(f"Backed up {runs} to {folder}.")


def migrate(
    to: Annotated[
        str, typer.Option(envvar="RLVITALS_MIGRATE_TO", help="An empty PostgreSQL database's URL.")
    ],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Move a stopped sidecar's SQLite store to PostgreSQL. The SQLite files are kept."""
    runs = _copy(config, data_dir, None, None, to)
    print(f"Moved {runs}. Now start `rlvitals serve` with that --database-url.")


def _copy(
    config: Path | None,
    data_dir: Path | None,
    database_url: str | None,
    folder: Path | None,
    target_url: str | None,
    salvaging: bool = False,
) -> str:
    """Copy the database to a folder or to a URL, and return how many runs it has, in words."""
    from rlvitals_service import settings
    from rlvitals_service.store import copying, salvage, streams
    from rlvitals_service.store.database import Database

    given = settings.load(config, data_dir=data_dir, database_url=database_url)
    url = given.database_url.get_secret_value() if given.database_url and folder else None
    if salvaging and url and not url.startswith("sqlite"):
        raise SetupError("--salvage is for SQLite. Restore PostgreSQL from a backup.")
    # These two take the folder's lock, or pushes acknowledged meanwhile would be left behind.
    locks = bool(target_url or salvaging)
    with (
        closing(Database(given.data_dir, url, "own" if locks else "read")) as source,
        closing(Database(folder or given.data_dir, target_url)) as target,
    ):
        try:
            if salvaging:
                for loss in salvage.salvage(source, target):
                    print(f"Left out {loss}.")
            else:
                copying.copy(source, target)
        except UnavailableError as error:
            raise SetupError(f"Nothing was copied. {error}") from None
        with target.read() as tx:
            count = len({stream.run for stream in streams.every(tx)})
    return "1 run" if count == 1 else f"{count} runs"

"""Telling a full disk and a damaged database from other errors, and naming the cure for each."""

import sqlite3
import zlib

import msgspec

from rlvitals_service.errors import DamagedDatabaseError, DiskFullError, StorageError

# SQLite's errors are known by their text, because Python 3.10 does not give their codes.
_SQLITE_FULL = "database or disk is full"
_SQLITE_IO_ERROR = "disk I/O error"  # A quota gives this, and so does a failing disk.
_SQLITE_DAMAGED = ("database disk image is malformed", "file is not a database", "malformed data")
_POSTGRES_FULL = "53100"
_POSTGRES_DAMAGED = ("XX001", "XX002")

_MAKE_ROOM = "Free some space there, or delete a run with `rlvitals delete RUN`."
_SALVAGE = (
    "Stop the sidecar, copy what is intact with `rlvitals backup NEW_FOLDER --salvage`, and serve "
    "that folder. Or restore a backup."
)


def diagnose(error: BaseException, is_sqlite: bool) -> StorageError | None:
    """The lasting fault behind an error in a transaction, if there is one."""
    text = str(error).partition("\n")[0]
    sqlite_text = text if isinstance(error, sqlite3.DatabaseError) else ""
    postgres_code = getattr(error, "sqlstate", None)
    if sqlite_text == _SQLITE_FULL or postgres_code == _POSTGRES_FULL:
        return DiskFullError(f"The database's disk is full. {_MAKE_ROOM}")
    if sqlite_text == _SQLITE_IO_ERROR:
        return DiskFullError(
            f"The database's disk gave an I/O error, so it is over a quota or failing. {_MAKE_ROOM}"
            " If there is room, check the disk."
        )
    # Neither database notices damage inside a stored value, which then fails to decode.
    is_undecodable = isinstance(error, zlib.error | msgspec.DecodeError)
    is_reported = sqlite_text.startswith(_SQLITE_DAMAGED) or postgres_code in _POSTGRES_DAMAGED
    if is_undecodable or is_reported:
        cure = _SALVAGE if is_sqlite else "Restore it from a backup."
        return DamagedDatabaseError(f"The database is damaged ({text}). {cure}")
    return None

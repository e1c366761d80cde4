"""Connections and transactions."""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import filelock
import sqlalchemy as sa
from sqlalchemy import bindparam
from sqlalchemy.dialects import postgresql, sqlite

from rlvitals.errors import SetupError
from rlvitals_service.errors import DiskFullError, UnavailableError
from rlvitals_service.store import faults, migrations, schema

SQLITE_FILE = "rlvitals.db"
_BUSY_MILLISECONDS = 30_000
_PAGES_PER_SHRINK = 256
_SCANNED_ROWS = 128  # What one round trip to PostgreSQL fetches.
_SMALL_BYTES = 2**15
_READERS, _IDLE_READERS = 14, 5
_ADVISORY_LOCK_ID = 0x726C7669  # PostgreSQL's advisory locks are named by a number.

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Upsert:
    """Insert a whole row, or replace the one with its primary key.

    Attributes:
        fixed: Indexed columns that never change. Setting them would rewrite their index.
    """

    table: sa.Table
    fixed: tuple[str, ...] = ()

    def build(self, dialect: str) -> sa.Insert:
        insert = (sqlite if dialect == "sqlite" else postgresql).insert(self.table)
        names = [c.name for c in self.table.c if not c.primary_key and c.name not in self.fixed]
        values = {name: insert.excluded[name] for name in names}
        statement: sa.Insert = insert.on_conflict_do_update(
            index_elements=list(self.table.primary_key), set_=values
        )
        return statement


Statement = sa.Select[Any] | sa.Insert | sa.Update | sa.Delete | Upsert
Row = tuple[Any, ...]


def matching(table: sa.Table, *columns: str) -> sa.ColumnElement[bool]:
    """`column = :column` for each name."""
    return sa.and_(*(table.c[name] == bindparam(name) for name in columns))


def if_small(column: sa.Column[bytes]) -> sa.Label[Any]:
    """The column's value, or NULL if it is large, for the reader to fetch by itself.

    A stored step can be megabytes, and `Transaction.scan` may hold many rows at once.
    """
    return sa.case((sa.func.length(column) <= _SMALL_BYTES, column)).label(column.name)


_GET_COUNTER = sa.select(schema.counters.c.value).where(matching(schema.counters, "name"))
_SET_COUNTER = Upsert(schema.counters)


class Transaction:
    """Runs module-level statements on the driver's own cursor.

    SQLAlchemy compiles each statement once. Going through its execution layer as well would cost
    several times as much as SQLite takes to run the statement. Compiled statements are kept for
    good, so define each once, with `bindparam`, and never build one for a single call.
    """

    def __init__(self, connection: Any, compile: Callable[[Statement], tuple[str, Any]]) -> None:
        self._connection = connection
        self._compile = compile
        self._last_id: int | None = None  # Stored once, at commit.
        self._scans = 0
        self._sqlite_scans: set[sqlite3.Cursor] = set()

    def rows(self, statement: Statement, /, **params: Any) -> list[Row]:
        rows: list[Row] = self._execute(statement, params).fetchall()
        return rows

    def scan(self, statement: Statement, /, **params: Any) -> Iterator[Row]:
        """Like `rows`, for a result that should not be held all at once."""
        if isinstance(self._connection, sqlite3.Connection):
            self._sqlite_scans.add(found := self._execute(statement, params))
            yield from iter(found.fetchone, None)
            self._sqlite_scans.remove(found)
            return
        # PostgreSQL sends a whole result at once, unless a cursor keeps it on the server.
        # If the caller stops early, the end of the transaction closes that.
        self._scans += 1
        cursor, (sql, constants) = f"scan_{self._scans}", self._compile(statement)
        execute = partial(self._connection.execute, prepare=False, binary=True)
        execute(f"DECLARE {cursor} NO SCROLL CURSOR FOR {sql}", constants | params)
        while True:
            rows = execute(f"FETCH {_SCANNED_ROWS} FROM {cursor}").fetchall()
            yield from rows
            if len(rows) < _SCANNED_ROWS:
                break
        execute(f"CLOSE {cursor}")

    def value(self, statement: Statement, /, **params: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(statement, **params)
        return rows[0][0] if rows else None

    def run(self, statement: Statement, /, **params: Any) -> int:
        """Return the number of rows changed."""
        return int(self._execute(statement, params).rowcount)

    def run_many(self, statement: Statement, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self._connection.cursor().executemany(self._compile(statement)[0], rows)

    def counter(self, name: str) -> int:
        return int(self.value(_GET_COUNTER, name=name) or 0)

    def set_counter(self, name: str, value: int) -> None:
        self.run(_SET_COUNTER, name=name, value=value)

    def new_id(self) -> int:
        """An id that was never used. Writers take turns, so ids rise in commit order."""
        self._last_id = (self._last_id or self.counter("id")) + 1
        return self._last_id

    def end_scans(self) -> None:
        """In SQLite, an unfinished scan would keep its snapshot for the connection's next user."""
        for cursor in self._sqlite_scans:
            cursor.close()

    def commit(self) -> None:
        if self._last_id:
            self.set_counter("id", self._last_id)
        self._connection.execute("COMMIT")

    def _execute(self, statement: Statement, params: dict[str, Any]) -> Any:
        sql, constants = self._compile(statement)
        return self._connection.execute(sql, constants | params if constants else params)


class Database:
    """An open store: SQLite in `data_dir`, unless `url` names another database.

    The `mode` is one of:

    - `create`: make the database or migrate it, and keep other sidecars off a SQLite file.
    - `own`: the same, but a SQLite file must exist already.
    - `read`: take no lock and change nothing, for use beside a running sidecar.

    Attributes:
        engine: The readers' connections. Writing has one of its own, so no reader can hold it up.
        file: The SQLite file, if that is what it is.
        full: Why it can't grow, from when a write fails until `space.DiskSpace` finds room again.
        damage: The first damage that a transaction came across. It lasts until it is reopened.
    """

    def __init__(
        self,
        data_dir: Path,
        url: str | None = None,
        mode: Literal["create", "own", "read"] = "create",
    ) -> None:
        self._write_lock = threading.Lock()
        self._compiled: dict[Statement, tuple[str, Any]] = {}
        self._file_lock: filelock.BaseFileLock | None = None
        address = _address(data_dir, url)
        self.is_sqlite = address.get_backend_name() == "sqlite"
        path = Path(address.database or "")
        self.file = path if self.is_sqlite else None
        self.full: str | None = None
        self.damage: str | None = None
        try:
            if self.is_sqlite and mode != "create" and not path.exists():
                raise SetupError(f"There is no database at {path}. Check --data-dir.")
            if self.is_sqlite and mode != "read":
                self._create_and_lock(path)
            self.engine = _engine(address, _IDLE_READERS, _READERS)
            self._write_engine = _engine(address, 1, 1)
            with self.engine.connect() as connection:
                if mode == "read":
                    migrations.require_current(connection)
                    return
                for sql in self._begin_write():
                    connection.exec_driver_sql(sql)
                migrations.upgrade(connection)
                connection.exec_driver_sql("COMMIT")
        except (OSError, sa.exc.DBAPIError) as error:
            cause = getattr(error, "orig", error)
            cure = "Check --data-dir or --database-url."
            if fault := faults.diagnose(cause, self.is_sqlite):
                is_full = isinstance(fault, DiskFullError)
                cure = "Free some space on its disk." if is_full else "Restore it from a backup."
            raise SetupError(
                f"Can't open the database {address.set(query={})}: {cause}. {cure}"
            ) from error

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """A consistent snapshot, which never waits for a writer."""
        begin = "BEGIN" if self.is_sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with self._transaction(self.engine, [begin]) as tx:
            yield tx

    @contextmanager
    def write(self, optional: bool = False) -> Iterator[Transaction]:
        """The one write transaction of the whole database. It is durable when the block ends.

        Every push waits while it is open, so keep it short and do no network I/O inside.

        Args:
            optional: If it finds the disk full, don't set `full`: pushes may still fit.
        """
        begin = self._begin_write()
        with self._write_lock, self._transaction(self._write_engine, begin, optional) as tx:
            yield tx

    def shrink(self) -> bool:
        """Give some of SQLite's unused pages back to the file system. Return whether it could.

        A file that was created without `auto_vacuum` can't shrink. New rows reuse its pages.
        """
        if not self.is_sqlite:
            return False
        with self._write_lock, self._connection(self._write_engine) as connection:
            pages_before = connection.execute("PRAGMA page_count").fetchall()
            # `execute` would stop after the first page.
            connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_SHRINK})")
            return bool(connection.execute("PRAGMA page_count").fetchall() != pages_before)

    def checkpoint(self) -> None:
        """Empty SQLite's write-ahead log into its file, as far as the open snapshots allow."""
        if not self.is_sqlite:
            return
        with self._write_lock, self._connection(self._write_engine) as connection:
            connection.execute("PRAGMA busy_timeout=100")  # Pushes must not wait for a backup.
            try:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                connection.execute(f"PRAGMA busy_timeout={_BUSY_MILLISECONDS}")

    def close(self) -> None:
        self._close_idle_connections()
        if self._file_lock:
            self._file_lock.release()

    def _close_idle_connections(self) -> None:
        self.engine.dispose()
        self._write_engine.dispose()

    def _begin_write(self) -> list[str]:
        if self.is_sqlite:
            return ["BEGIN IMMEDIATE"]
        return ["BEGIN", f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})"]

    @contextmanager
    def _transaction(
        self, engine: sa.Engine, begin: list[str], optional: bool = False
    ) -> Iterator[Transaction]:
        """Commit if the block succeeds."""
        with self._connection(engine, optional) as connection:
            for sql in begin:
                connection.execute(sql)
            tx = Transaction(connection, self._compile)
            try:
                yield tx
            finally:
                tx.end_scans()
            tx.commit()

    @contextmanager
    def _connection(self, engine: sa.Engine, optional: bool = False) -> Iterator[Any]:
        """The driver's connection. Errors that are not bugs become `UnavailableError`."""
        driver = engine.dialect.loaded_dbapi
        try:
            pooled = engine.raw_connection()
            connection: Any = pooled.driver_connection
            try:
                yield connection
            except BaseException:
                try:
                    connection.rollback()
                except driver.Error:
                    self._close_idle_connections()  # The server is gone, so they are too.
                    pooled.invalidate()
                raise
            finally:
                pooled.close()
        except Exception as error:
            if fault := faults.diagnose(error, self.is_sqlite):
                if isinstance(fault, DiskFullError):
                    self.full = self.full if optional else str(fault)
                elif self.damage is None:
                    self.damage = str(fault)
                    logger.error("%s", fault)
                raise fault from error
            passing = (driver.OperationalError, driver.InterfaceError, driver.InternalError)
            if isinstance(error, (*passing, sa.exc.TimeoutError)):
                raise UnavailableError(f"The database is unavailable: {error}") from error
            raise

    def _compile(self, statement: Statement) -> tuple[str, Any]:
        """The statement's SQL, and the values of the constants in it."""
        if (known := self._compiled.get(statement)) is None:
            dialect = self.engine.dialect
            built = statement.build(dialect.name) if isinstance(statement, Upsert) else statement
            compiled = built.compile(dialect=dialect)
            constants = {k: v for k, v in (compiled.params or {}).items() if v is not None}
            known = self._compiled[statement] = (str(compiled), constants)
        return known

    def _create_and_lock(self, path: Path) -> None:
        """Create the file, private to this user, and keep other sidecars off it."""
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._file_lock = filelock.FileLock(f"{path}.lock", mode=0o600, thread_local=False)
        try:
            self._file_lock.acquire(blocking=False)
        except filelock.Timeout:
            raise SetupError(
                f"Another sidecar is using {path.parent}. Stop it, or choose another folder."
            ) from None


def _address(data_dir: Path, url: str | None) -> sa.URL:
    if url is None:
        return sa.URL.create("sqlite", database=str(data_dir / SQLITE_FILE))
    with suppress(sa.exc.ArgumentError, ValueError):
        address = sa.make_url(url)
        if address.get_backend_name() in ("postgres", "postgresql"):
            return address.set(drivername="postgresql+psycopg")
        if address.drivername == "sqlite" and address.database not in (None, "", ":memory:"):
            return address
    raise SetupError("--database-url must be postgresql://USER@HOST/NAME or sqlite:///FILE.")


def _engine(address: sa.URL, idle: int, most: int) -> sa.Engine:
    """A pool that opens at `most` so many connections, and keeps `idle` of them open."""
    options: dict[str, Any] = {"isolation_level": "AUTOCOMMIT", "pool_reset_on_return": None}
    options |= {"pool_size": idle, "max_overflow": most - idle}
    if address.get_backend_name() == "sqlite":
        # Reuse the most recent connection (LIFO), whose cache still holds the newest pages.
        options |= {"pool_use_lifo": True, "paramstyle": "named"}
        options |= {"connect_args": {"timeout": _BUSY_MILLISECONDS / 1000}}
        setup = [
            "PRAGMA journal_mode=WAL",  # Readers and the writer don't block each other.
            "PRAGMA synchronous=FULL",  # A commit survives a power cut...
            "PRAGMA fullfsync=ON",  # ...on macOS too.
            "PRAGMA journal_size_limit=67108864",  # The WAL file shrinks to 64 MiB after a burst.
            "PRAGMA wal_autocheckpoint=4000",  # Pages that change often are copied back less often.
            "PRAGMA secure_delete=FAST",  # Zeroing freed pages would need as much room as they had.
        ]
        for_new_file = [
            "PRAGMA page_size=8192",  # Records fit with little waste.
            "PRAGMA auto_vacuum=INCREMENTAL",  # The file can shrink when a run is deleted.
        ]
    else:
        # Without probes, a server whose machine vanished would hold a writer for many minutes.
        probes = {"keepalives_idle": 5, "keepalives_interval": 2, "keepalives_count": 3}
        options |= {"connect_args": {"connect_timeout": 5, "tcp_user_timeout": 15_000, **probes}}
        # A frozen sidecar must not keep the write lock from the others.
        setup = ["SET synchronous_commit=on", "SET idle_in_transaction_session_timeout='60s'"]
        for_new_file = []
    try:
        engine = sa.create_engine(address, **options)
    except ImportError as error:
        raise SetupError(
            "PostgreSQL needs rlvitals installed with its `postgres` extra."
        ) from error

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        is_new = for_new_file and connection.execute("PRAGMA page_count").fetchall() == [(0,)]
        for sql in for_new_file + setup if is_new else setup:
            connection.execute(sql)

    return engine

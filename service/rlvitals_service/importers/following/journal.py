"""What a watcher keeps on disk: how far it has read, and the records that it has yet to send."""

import hashlib
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from rlvitals import wire
from rlvitals.errors import SetupError
from rlvitals.reporting import files
from rlvitals_service.importers.following.event_tail import EventPosition
from rlvitals_service.importers.following.live_rows import RunProgress
from rlvitals_service.importers.following.stretches import Context
from rlvitals_service.importers.following.text_tail import TextPosition

_VERSION = 1
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE state (id INTEGER PRIMARY KEY, json BLOB NOT NULL);
    CREATE TABLE unsent (id INTEGER PRIMARY KEY, run TEXT NOT NULL, push BLOB NOT NULL);
    CREATE INDEX unsent_by_run ON unsent (run, id);
    CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID;
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""


class WatchedRole(msgspec.Struct):
    """It is stored by field name.

    Attributes:
        next_seq: It starts from the clock. That is above the numbers of an earlier watcher, and
            below those of an import, so the sidecar takes no record for a repeat of theirs.
        open_attempt: The attempt that the sidecar has been sent, until it is told of its end.
    """

    next_seq: int = msgspec.field(default_factory=lambda: time.time_ns() // 10_000)
    metrics: set[str] = set()
    open_attempt: int | None = None


class WatchedRun(msgspec.Struct):
    """It is stored by field name. `is_ours` once the sidecar's run of this name is known to be."""

    roles: dict[str, WatchedRole] = {}
    is_ours: bool = False


class WatchState(msgspec.Struct):
    """It is stored by field name.

    Attributes:
        is_rereading: The file began again, and all of its rows so far had been seen before.
        chosen_run: The file's name for the run that `--run` means.
        progress: By the run's name in the file.
        runs: By the run's name in the sidecar.
    """

    text: TextPosition = msgspec.field(default_factory=TextPosition)
    context: Context = msgspec.field(default_factory=Context)
    events: dict[str, EventPosition] = {}
    is_rereading: bool = False
    chosen_run: str | None = None
    progress: dict[str, RunProgress] = {}
    runs: dict[str, WatchedRun] = {}


def default_path(watched: Path, run: str | None, url: str) -> Path:
    """A named run keeps its journal when it goes on in another file."""
    subject = f"{url}\n{run or watched.resolve()}"
    digest = hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:16]
    return files.default_root().with_name("watch") / f"{digest}.db"


class Journal:
    """A SQLite file, which one watcher holds for as long as it runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._explained():
            files.make_folder(path.parent)
            self._db = sqlite3.connect(path, timeout=0)
        try:
            with self._explained():
                self.state = self._load()
        except SetupError:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Store the changes to `state` and to the tables together, or not at all."""
        with self._explained(), self._db:
            yield
            encoded = msgspec.json.encode(self.state)
            self._db.execute("REPLACE INTO state VALUES (1, ?)", (encoded,))

    def clear(self) -> None:
        with self.transaction():
            self.state = WatchState()
            self._db.execute("DELETE FROM unsent")
            self._db.execute("DELETE FROM seen")

    def see(self, content: str) -> bool:
        """Note a row. Return whether it is the first time."""
        digest = hashlib.blake2b(content.encode(errors="replace"), digest_size=12).digest()
        return bool(self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (digest,)).rowcount)

    def add(self, push: wire.Push) -> None:
        values = (push.run, msgspec.json.encode(push))
        self._db.execute("INSERT INTO unsent (run, push) VALUES (?, ?)", values)

    def unsent(self, run: str, limit: int = -1) -> Iterator[tuple[int, bytes]]:
        """The id and the JSON of a run's oldest pushes. Each has one record at most."""
        query = "SELECT id, push FROM unsent WHERE run = ? ORDER BY id LIMIT ?"
        return self._db.execute(query, (run, limit))

    def remove(self, run: str, through: int) -> None:
        self._db.execute("DELETE FROM unsent WHERE run = ? AND id <= ?", (run, through))

    def count_unsent(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM unsent").fetchone()[0])

    def _load(self) -> WatchState:
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise SetupError(f"{self.path} was written by a newer rlvitals. Upgrade this one.")
        if not version:
            self._db.executescript(_SCHEMA)
        stored = self._db.execute("SELECT json FROM state").fetchone()
        return msgspec.json.decode(stored[0], type=WatchState) if stored else WatchState()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            if "locked" in str(error):
                raise SetupError(
                    "Another `rlvitals watch` is following this file or run. Stop that one, or "
                    "give another name with --run."
                ) from None
            raise SetupError(
                f"Can't keep the position in {self.path}: {error}. Delete that file if it is "
                "damaged, or set XDG_STATE_HOME to a folder that can be written."
            ) from None

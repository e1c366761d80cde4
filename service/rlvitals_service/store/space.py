"""Giving back the disk space of deleted runs, even when the disk is full.

Deleting is a write, so it needs room of its own. A SQLite store therefore holds some in reserve.
Once a write has failed for lack of room, pushes are refused until a trial write succeeds. They
can't then use up the reserve while it is lent to a deletion.
"""

import logging
import os
import shutil
import tempfile
import threading
from contextlib import suppress

from rlvitals_service.errors import DiskFullError
from rlvitals_service.store import deleting, streams
from rlvitals_service.store.database import Database
from rlvitals_service.store.log import Follower

RESERVE_BYTES = 40 * 2**20
"""Room to move a whole write-ahead log into the database file, and then to start a new log."""
_TRIAL_BYTES = 2**20
_TRIAL = Follower("trial write")
_ROWS_PER_TURN_WHEN_FULL = 200

logger = logging.getLogger(__name__)


class DiskSpace:
    """Deletes runs, and notices when a full disk has room again. Run `turn` in a `Worker`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._is_freeing = False
        self._reserve = None
        if database.file:
            # It has no name, so it is freed however the process ends.
            with suppress(OSError):
                self._reserve = tempfile.TemporaryFile(dir=database.file.parent)  # noqa: SIM115
        self._fill_reserve()

    def delete(self, run: str) -> bool:
        """Delete a run, and return whether there was one. `turn` then frees its space."""
        with self._lock:
            try:
                return self._delete(run)
            except DiskFullError:
                self._lend_reserve()
                return self._delete(run)

    def turn(self) -> bool:
        """Free some space, and return whether there is more to free."""
        with self._lock, suppress(DiskFullError):  # `Database.full` reports it.
            if self._is_freeing or deleting.is_purging(self._database):
                self._is_freeing = self._free_some()
                return True
            if self._database.full:
                self._check_for_room()
        return False

    def close(self) -> None:
        if self._reserve:
            self._reserve.close()

    def _delete(self, run: str) -> bool:
        with self._database.write() as tx:
            if found := streams.of_run(tx, run):
                deleting.delete(tx, run)
        return bool(found)

    def _free_some(self) -> bool:
        database, rows = self._database, deleting.ROWS_PER_TURN
        if database.full:
            self._lend_reserve()
            rows = _ROWS_PER_TURN_WHEN_FULL
        if deleting.purge(database, rows) or database.shrink():
            return True
        with suppress(DiskFullError):
            database.checkpoint()  # Only now does the file get shorter.
        return False

    def _check_for_room(self) -> None:
        """A small write may fit where no push does, so this one is as large as a batch of them."""
        self._database.checkpoint()
        self._fill_reserve()
        with self._database.write() as tx:
            _TRIAL.save(tx, "", "", os.urandom(_TRIAL_BYTES))
        try:
            self._database.checkpoint()
        finally:
            with self._database.write() as tx:
                _TRIAL.forget(tx, "", "")
        self._database.full = None
        logger.info("The database's disk has room again.")

    def _lend_reserve(self) -> None:
        if self._reserve:
            self._reserve.truncate(0)
        with suppress(DiskFullError):  # The log itself may still have room.
            self._database.checkpoint()

    def _fill_reserve(self) -> None:
        """Take at most half of the room that there is. The sidecar also works without any."""
        if self._reserve and self._database.file and hasattr(os, "posix_fallocate"):
            with suppress(OSError):
                held = os.fstat(self._reserve.fileno()).st_size
                free = shutil.disk_usage(self._database.file.parent).free
                size = min(RESERVE_BYTES, (held + free) // 2)
                os.posix_fallocate(self._reserve.fileno(), 0, size)

"""Records that the sidecar has not acknowledged: on disk if possible, and otherwise in memory.

A reporter owns one folder in its run's folder. Each file of records in it is one push, and is
deleted when that push is acknowledged. docs/reporter.md gives the format.
"""

import contextlib
import os
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rlvitals.reporting import files
from rlvitals.reporting.identity import Identity
from rlvitals.warn_once import WarnOnce

VERSION = 1
BATCH_BYTES = 2**19
BATCH_RECORDS = 1_000
MAX_DISK_BYTES = 2**30
MAX_MEMORY_BYTES = 64 * 2**20
MAX_REFUSED_BYTES = 16 * 2**20

_HEADER = b'{"spool":'
_OWNER, _CLOSED, _BATCHES = "owner", "closed", "*.records"


class _Header(msgspec.Struct):
    spool: int
    sender: Identity


@dataclass(eq=False)
class Batch:
    """The records of one push.

    Attributes:
        first: How many records came before it.
        records: Its JSON records, or None while they are only on disk.
        saved: Its file holds all of them.
    """

    first: int
    path: Path
    records: list[bytes] | None = field(default_factory=list)
    size: int = 0
    saved: bool = True


class Spool:
    """A reporter's own backlog. One thread appends while another takes.

    Attributes:
        appended: Records so far.
        settled: How many of the first records are no longer waiting.
    """

    def __init__(self, root: Path, identity: Identity, trouble: WarnOnce) -> None:
        name = f"{_launch(identity)}.{identity.rank}.{os.urandom(6).hex()}"
        self.folder = files.run_folder(root, identity.run) / name
        self.identity = identity
        self.appended = self.settled = 0
        self._trouble = trouble
        self._header = files.frame(msgspec.json.encode(_Header(VERSION, identity)))
        self._batches: deque[Batch] = deque()
        self._filling: Batch | None = None
        self._mutex = threading.Lock()
        self._lock: files.Lock | None = None

    def append(self, records: list[bytes]) -> None:
        with self._mutex:
            start = 0
            while start < len(records):
                start += self._fill(records[start : start + BATCH_RECORDS])
            self._shed(saved=True, limit=MAX_DISK_BYTES)
            self._shed(saved=False, limit=MAX_MEMORY_BYTES)

    def oldest(self) -> tuple[Batch, list[bytes]] | None:
        """The next batch and its records. It stays in the spool until `discard`."""
        with self._mutex:
            if not self._batches:
                return None
            batch = self._batches[0]
            if batch is self._filling:
                self._filling = None
            if batch.records is not None:
                return batch, batch.records
            try:
                return batch, read_records(batch.path, self._trouble)
            except OSError as error:
                self._trouble.lose("unreadable", f"skipped part of the spool: {error}.")
                self._forget(batch)
                return batch, []

    def discard(self, batch: Batch) -> None:
        with self._mutex:
            if batch in self._batches:
                self._delete(batch)

    def set_aside(self, body: bytes) -> str:
        """Keep a refused push where the user can mend and resend it, and say where."""
        path = self.folder.with_name(f"{self.folder.name}.refused")
        try:
            files.make_folder(path.parent)
            if not path.exists() or path.stat().st_size < MAX_REFUSED_BYTES:
                files.write(path, body + b"\n")
        except OSError as error:
            return f"They could not be set aside: {error}."
        return f"They are set aside in {path}."

    def mark_closed(self) -> None:
        """Let the next reporter tell the sidecar that this one ended well, if this one can't."""
        with self._mutex, contextlib.suppress(OSError):
            self._claim_folder()
            files.write(self.folder / _CLOSED, b"")

    def release(self, *, finished: bool) -> None:
        """Give up the folder: remove it if `finished`, or else leave it to the next reporter."""
        with self._mutex:
            for batch in self._batches:
                if not batch.saved:  # The disk may have room again.
                    batch.saved = self._write(batch.path, batch.records or [], fresh=True)
            if not all(batch.saved for batch in self._batches):
                self._trouble.lose("unsaved", "closed with records neither delivered nor spooled.")
            if self._lock and finished:
                _remove(self.folder, self._lock)
            elif self._lock:
                self._lock.release()

    def _fill(self, records: list[bytes]) -> int:
        """Put as many of `records` as fit into the newest batch, and return how many."""
        batch = self._filling
        if batch is None:
            batch = Batch(self.appended, self.folder / f"{self.appended:016d}.records")
            self._batches.append(batch)
        assert batch.records is not None
        taken: list[bytes] = []
        for record in records[: BATCH_RECORDS - len(batch.records)]:
            if batch.size >= BATCH_BYTES:
                break
            taken.append(record)
            batch.size += len(record)
        batch.saved = batch.saved and self._write(batch.path, taken, fresh=not batch.records)
        batch.records += taken
        self.appended += len(taken)
        full = batch.size >= BATCH_BYTES or len(batch.records) >= BATCH_RECORDS
        self._filling = None if full else batch
        if full and batch.saved:
            batch.records = None
        return len(taken)

    def _write(self, path: Path, records: list[bytes], *, fresh: bool) -> bool:
        data = b"".join(map(files.frame, records))
        try:
            if fresh:
                self._claim_folder()
            files.write(path, self._header + data if fresh else data)
        except OSError as error:
            self._trouble.warn(
                "disk",
                f"can't write the spool in {self.folder.parent} ({error}). Records wait in memory "
                "and are still sent. Free some space, or set RLVITALS_SPOOL_DIR.",
            )
            return False
        return True

    def _claim_folder(self) -> None:
        if self._lock and self.folder.exists():  # A cleaner of old files may have removed it.
            return
        if self._lock:
            self._lock.release()
        # Under a name that others ignore until it is locked, so that nobody adopts it meanwhile.
        hidden = self.folder.with_name(f".{self.folder.name}")
        files.make_folder(hidden)
        try:
            files.write(hidden / _OWNER, self._header, "wb")
            self._lock = files.Lock(hidden / _OWNER)
            hidden.rename(self.folder)
        except OSError:
            shutil.rmtree(hidden, ignore_errors=True)
            raise

    def _shed(self, *, saved: bool, limit: int) -> None:
        batches = [batch for batch in self._batches if batch.saved == saved]
        excess = sum(batch.size for batch in batches) - limit
        for batch in batches:
            if excess <= 0:
                break
            excess -= batch.size
            self._delete(batch)
            self._trouble.lose(
                "spool full",
                f"the backlog passed {limit / 2**20:g} MiB {'on disk' if saved else 'in memory'}, "
                "so its oldest records are being dropped. Check the sidecar.",
            )

    def _delete(self, batch: Batch) -> None:
        with contextlib.suppress(OSError):
            batch.path.unlink()
        self._forget(batch)

    def _forget(self, batch: Batch) -> None:
        self._batches.remove(batch)
        if batch is self._filling:
            self._filling = None
        self.settled = self._batches[0].first if self._batches else self.appended


@dataclass
class Orphan:
    """The locked folder of a reporter that is gone."""

    folder: Path
    identity: Identity
    lock: files.Lock

    @property
    def batches(self) -> list[Path]:
        return sorted(self.folder.glob(_BATCHES))

    @property
    def closed(self) -> bool:
        return (self.folder / _CLOSED).exists()

    def remove(self) -> None:
        _remove(self.folder, self.lock)


def orphans(spool: Spool, trouble: WarnOnce) -> Iterator[Orphan]:
    """Lock the run's abandoned folders one at a time, earliest attempt first."""
    try:
        folders = sorted(spool.folder.parent.iterdir())
    except OSError:
        return
    peers, rank = f"{_launch(spool.identity)}.", spool.identity.rank
    for folder in folders:
        if folder == spool.folder or not folder.name[0].isdigit():
            continue
        # On a shared disk, only rank 0 probes the locks of all the launch's other ranks.
        if rank and folder.name.startswith(peers) and not folder.name.startswith(f"{peers}{rank}."):
            continue
        try:
            lock = files.Lock(folder / _OWNER)
        except OSError:  # Not a spool, or just adopted by someone else.
            continue
        try:
            if lock.held and (identity := _read_identity(folder, trouble)):
                yield Orphan(folder, identity, lock)
            elif lock.held:
                _remove(folder, lock)
        finally:
            lock.release()


def read_records(path: Path, trouble: WarnOnce) -> list[bytes]:
    payloads, damaged = files.unframe(path.read_bytes())
    if damaged:
        trouble.lose("damage", f"skipped a torn or corrupt part of {path}. The rest is sent.")
    # A write that was tried again after a full disk may have repeated some.
    return [payload for payload in dict.fromkeys(payloads) if not payload.startswith(_HEADER)]


def _read_identity(folder: Path, trouble: WarnOnce) -> Identity | None:
    """Every file starts with the header, so any one intact copy will do."""
    batches = sorted(folder.glob(_BATCHES))
    for path in [*batches, folder / _OWNER]:
        with contextlib.suppress(OSError, msgspec.DecodeError, IndexError):
            header = msgspec.json.decode(files.unframe(path.read_bytes())[0][0], type=_Header)
            if header.spool == VERSION:
                return header.sender
    if batches:
        trouble.warn(
            "foreign",
            f"left {folder} unsent: it is damaged, or a newer rlvitals wrote it. "
            "Upgrade rlvitals, or delete that folder.",
        )
    return None


def _launch(identity: Identity) -> str:
    return f"{identity.attempt:016d}.{files.safe_name(identity.role)}"


def _remove(folder: Path, lock: files.Lock) -> None:
    """Remove a folder, unless it still holds records."""
    with contextlib.suppress(OSError):
        if not any(folder.glob(_BATCHES)):
            (folder / _CLOSED).unlink(missing_ok=True)
            (folder / _OWNER).unlink()
    lock.release()  # NFS keeps a deleted file in its folder while it is open.
    with contextlib.suppress(OSError):
        folder.rmdir()

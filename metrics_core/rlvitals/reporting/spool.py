"""Records that the sidecar has not acknowledged: on disk if possible, and otherwise in memory.

A reporter owns one folder in its run's folder, and holds a lock on the file `owner` in it. Records
are kept in segments: a segment is one file and one push, and is deleted when that push is
acknowledged. A folder whose reporter is gone is an orphan, which any reporter of the run may send.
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
SEGMENT_BYTES = 2**19
SEGMENT_RECORDS = 1_000
MAX_DISK_BYTES = 2**30
MAX_MEMORY_BYTES = 64 * 2**20
MAX_REFUSED_BYTES = 16 * 2**20

_HEADER_PREFIX = b'{"spool":'
_OWNER_FILE, _CLOSED_FILE, _SEGMENT_FILES = "owner", "closed", "*.records"


class _SpoolHeader(msgspec.Struct):
    """The first frame of every file. `spool` is the format's version."""

    spool: int
    sender: Identity


@dataclass(eq=False)
class Segment:
    """The records of one push.

    Attributes:
        first: The number of its first record, counting from 0.
        records: Its JSON records, or None while they are only on disk.
        size: The bytes of its records.
        on_disk: Its file holds all of them. False after a write has failed.
    """

    first: int
    path: Path
    records: list[bytes] | None = field(default_factory=list)
    size: int = 0
    on_disk: bool = True


class Spool:
    """A reporter's own backlog. One thread appends while another takes.

    Attributes:
        appended: How many records have been appended.
        settled: How many records, from the first, have been sent, set aside or dropped.
    """

    def __init__(self, root: Path, identity: Identity, warnings: WarnOnce) -> None:
        name = f"{_launch_prefix(identity)}.{identity.rank}.{os.urandom(6).hex()}"
        self.folder = files.run_folder(root, identity.run) / name
        self.identity = identity
        self.appended = self.settled = 0
        self._warnings = warnings
        self._header = files.frame(msgspec.json.encode(_SpoolHeader(VERSION, identity)))
        self._segments: deque[Segment] = deque()
        self._filling: Segment | None = None
        self._mutex = threading.Lock()
        self._folder_lock: files.Lock | None = None

    def append(self, records: list[bytes]) -> None:
        with self._mutex:
            start = 0
            while start < len(records):
                start += self._fill(records[start : start + SEGMENT_RECORDS])
            self._drop_oldest(on_disk=True, limit=MAX_DISK_BYTES)
            self._drop_oldest(on_disk=False, limit=MAX_MEMORY_BYTES)

    def oldest(self) -> tuple[Segment, list[bytes]] | None:
        """The next segment and its records. It stays in the spool until `discard`."""
        with self._mutex:
            if not self._segments:
                return None
            segment = self._segments[0]
            if segment is self._filling:
                self._filling = None
            if segment.records is not None:
                return segment, segment.records
            try:
                return segment, read_records(segment.path, self._warnings)
            except OSError as error:
                self._warnings.lose("unreadable", f"skipped part of the spool: {error}.")
                self._forget(segment)
                return segment, []

    def discard(self, segment: Segment) -> None:
        with self._mutex:
            if segment in self._segments:
                self._delete(segment)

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
            files.write(self.folder / _CLOSED_FILE, b"")

    def release(self, *, finished: bool) -> None:
        """Give up the folder: remove it if `finished`, or else leave it to the next reporter."""
        with self._mutex:
            for segment in self._segments:
                if not segment.on_disk:  # The disk may have room again.
                    segment.on_disk = self._write(segment, segment.records or [], new_file=True)
            if not all(segment.on_disk for segment in self._segments):
                self._warnings.lose("unsaved", "closed with records neither delivered nor spooled.")
            if self._folder_lock and finished:
                _remove(self.folder, self._folder_lock)
            elif self._folder_lock:
                self._folder_lock.release()

    def _fill(self, records: list[bytes]) -> int:
        """Put as many of `records` as fit into the newest segment, and return how many."""
        segment = self._filling
        if segment is None:
            segment = Segment(self.appended, self.folder / f"{self.appended:016d}.records")
            self._segments.append(segment)
        assert segment.records is not None
        taken: list[bytes] = []
        for record in records[: SEGMENT_RECORDS - len(segment.records)]:
            if segment.size >= SEGMENT_BYTES:
                break
            taken.append(record)
            segment.size += len(record)
        if segment.on_disk:
            segment.on_disk = self._write(segment, taken, new_file=not segment.records)
        segment.records += taken
        self.appended += len(taken)
        full = segment.size >= SEGMENT_BYTES or len(segment.records) >= SEGMENT_RECORDS
        self._filling = None if full else segment
        if full and segment.on_disk:
            segment.records = None
        return len(taken)

    def _write(self, segment: Segment, records: list[bytes], *, new_file: bool) -> bool:
        """Append records to a segment's file, and return whether that worked."""
        data = b"".join(map(files.frame, records))
        try:
            if new_file:
                self._claim_folder()
            files.write(segment.path, self._header + data if new_file else data)
        except OSError as error:
            self._warnings.warn(
                "disk",
                f"can't write the spool in {self.folder.parent} ({error}). Records wait in memory "
                "and are still sent. Free some space, or set RLVITALS_SPOOL_DIR.",
            )
            return False
        return True

    def _claim_folder(self) -> None:
        """Make and lock this reporter's folder, unless it has it already."""
        # A cleaner of old files may have removed the folder since it was locked.
        if self._folder_lock and self.folder.exists():
            return
        if self._folder_lock:
            self._folder_lock.release()
        # Make it under a hidden name until it is locked, or another reporter could take it for an
        # orphan.
        hidden = self.folder.with_name(f".{self.folder.name}")
        files.make_folder(hidden)
        try:
            files.write(hidden / _OWNER_FILE, self._header, "wb")
            self._folder_lock = files.Lock(hidden / _OWNER_FILE)
            hidden.rename(self.folder)
        except OSError:
            shutil.rmtree(hidden, ignore_errors=True)
            raise

    def _drop_oldest(self, *, on_disk: bool, limit: int) -> None:
        """Keep the segments that are on disk, or those only in memory, within `limit` bytes."""
        segments = [segment for segment in self._segments if segment.on_disk == on_disk]
        where = "on disk" if on_disk else "in memory"
        excess = sum(segment.size for segment in segments) - limit
        for segment in segments:
            if excess <= 0:
                break
            excess -= segment.size
            self._delete(segment)
            self._warnings.lose(
                "spool full",
                f"the backlog passed {limit / 2**20:g} MiB {where}, so its oldest records are "
                "being dropped. Check the sidecar.",
            )

    def _delete(self, segment: Segment) -> None:
        with contextlib.suppress(OSError):
            segment.path.unlink()
        self._forget(segment)

    def _forget(self, segment: Segment) -> None:
        self._segments.remove(segment)
        if segment is self._filling:
            self._filling = None
        self.settled = self._segments[0].first if self._segments else self.appended


@dataclass
class Orphan:
    """The locked folder of a reporter that is gone."""

    folder: Path
    identity: Identity
    lock: files.Lock

    @property
    def segments(self) -> list[Path]:
        return sorted(self.folder.glob(_SEGMENT_FILES))

    @property
    def closed(self) -> bool:
        return (self.folder / _CLOSED_FILE).exists()

    def remove(self) -> None:
        _remove(self.folder, self.lock)


def orphans(spool: Spool, warnings: WarnOnce) -> Iterator[Orphan]:
    """Lock the run's abandoned folders one at a time, earliest attempt first."""
    try:
        folders = sorted(spool.folder.parent.iterdir())
    except OSError:
        return
    peers, rank = f"{_launch_prefix(spool.identity)}.", spool.identity.rank
    for folder in folders:
        if folder == spool.folder or not folder.name[0].isdigit():
            continue
        # On a shared disk, every rank probing every other's lock would be quadratic. So within one
        # launch, rank 0 probes them all, and the others only their own rank's.
        if rank and folder.name.startswith(peers) and not folder.name.startswith(f"{peers}{rank}."):
            continue
        try:
            lock = files.Lock(folder / _OWNER_FILE)
        except OSError:  # Not a spool, or just adopted by someone else.
            continue
        try:
            if lock.held and (identity := _read_identity(folder, warnings)):
                yield Orphan(folder, identity, lock)
            elif lock.held:
                _remove(folder, lock)
        finally:
            lock.release()


def read_records(path: Path, warnings: WarnOnce) -> list[bytes]:
    """Read a segment's file, skipping its header and any damaged frame."""
    payloads, damaged = files.unframe(path.read_bytes())
    if damaged:
        warnings.lose("damage", f"skipped a torn or corrupt part of {path}. The rest is sent.")
    # A write that was tried again after a full disk may have repeated some.
    return [each for each in dict.fromkeys(payloads) if not each.startswith(_HEADER_PREFIX)]


def _read_identity(folder: Path, warnings: WarnOnce) -> Identity | None:
    """Every file starts with the header, so any one intact copy will do."""
    segments = sorted(folder.glob(_SEGMENT_FILES))
    for path in [*segments, folder / _OWNER_FILE]:
        with contextlib.suppress(OSError, msgspec.DecodeError, IndexError):
            header = msgspec.json.decode(files.unframe(path.read_bytes())[0][0], type=_SpoolHeader)
            if header.spool == VERSION:
                return header.sender
    if segments:
        warnings.warn(
            "foreign",
            f"left {folder} unsent: it is damaged, or a newer rlvitals wrote it. "
            "Upgrade rlvitals, or delete that folder.",
        )
    return None


def _launch_prefix(identity: Identity) -> str:
    """How the folders of one launch and role begin. They sort by attempt."""
    return f"{identity.attempt:016d}.{files.safe_name(identity.role)}"


def _remove(folder: Path, lock: files.Lock) -> None:
    """Remove a folder, unless it still holds records."""
    with contextlib.suppress(OSError):
        if not any(folder.glob(_SEGMENT_FILES)):
            (folder / _CLOSED_FILE).unlink(missing_ok=True)
            (folder / _OWNER_FILE).unlink()
    lock.release()  # NFS keeps a deleted file in its folder while it is open.
    with contextlib.suppress(OSError):
        folder.rmdir()

"""Records that the sidecar has not acknowledged: on disk if possible, and otherwise in memory.

A sender owns one folder in its run's folder. Records are kept in segments: a segment is one file
and one push, and is deleted when that push is acknowledged.
"""

import contextlib
import os
import shutil
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rlvitals.configs import FlatConfig
from rlvitals.reporting import files, folders
from rlvitals.reporting.folders import SenderEnding, SpoolHeader
from rlvitals.reporting.identity import Identity
from rlvitals.warn_once import WarnOnce

SEGMENT_BYTES = 2**19
SEGMENT_RECORDS = 1_000
MAX_DISK_BYTES = 2**30
MAX_MEMORY_BYTES = 64 * 2**20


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
    """A sender's own backlog. One thread appends while another takes.

    Attributes:
        appended: The next record's number.
        settled: Every record with a lower number has been sent, set aside or dropped.
        ending: How the sender ended. Nothing is appended once it is set.
        config: Its latest config and tags. They have a file of their own, and take no number.
    """

    def __init__(
        self,
        root: Path,
        identity: Identity,
        warnings: WarnOnce,
        *,
        offline: bool,
        first_seq: int = 0,
    ) -> None:
        name = folders.folder_name(identity, os.urandom(6).hex())
        self.folder = files.run_folder(root, identity.run) / name
        self.identity = identity
        self.appended = self.settled = first_seq
        self.ending: SenderEnding | None = None
        self.config: FlatConfig | None = None
        self._warnings = warnings
        self._offline = offline
        self._header = files.frame(
            msgspec.json.encode(SpoolHeader(folders.VERSION, identity, offline))
        )
        self._next_touch = 0.0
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

    def set_config(self, config: FlatConfig) -> None:
        with self._mutex, contextlib.suppress(OSError):
            self._claim_folder()
            data = files.frame(msgspec.json.encode(config))
            files.write(self.folder / folders.CONFIG_FILE, data, "wb")
        self.config = config

    def skip(self) -> None:
        """Leave out a number, by which the sidecar sees that something was dropped here."""
        with self._mutex:
            self.appended += 1
            if not self._segments:
                self.settled = self.appended

    @property
    def on_disk(self) -> bool:
        """Whether no record waits in memory alone. It takes no lock, as the trainer may ask."""
        return all(segment.on_disk for segment in self._segments.copy())

    @property
    def backlog_bytes(self) -> int:
        with self._mutex:
            return sum(segment.size for segment in self._segments)

    def backlog(self) -> list[bytes]:
        """Every record that waits. They stay in the spool."""
        with self._mutex:
            return [record for segment in self._segments for record in self._read(segment)]

    def oldest(self) -> tuple[Segment, list[bytes]] | None:
        """The next segment and its records. It stays in the spool until `discard`."""
        with self._mutex:
            if not self._segments:
                return None
            segment = self._segments[0]
            if segment is self._filling:
                self._filling = None
            return segment, self._read(segment)

    def discard(self, segment: Segment) -> None:
        with self._mutex:
            if segment in self._segments:
                self._delete(segment)

    def touch(self) -> None:
        """Show `rlvitals sync` that this sender lives. Call it often."""
        if time.monotonic() < self._next_touch:
            return
        self._next_touch = time.monotonic() + folders.TOUCH_SECONDS
        with contextlib.suppress(OSError):
            os.utime(self.folder / folders.OWNER_FILE)

    def end(self, *, closed: bool = False, error: str | None = None) -> None:
        """Note how the sender ended, so that another can tell the sidecar if this one can't."""
        ending = SenderEnding(closed, error, self.appended)
        with self._mutex, contextlib.suppress(OSError):
            self._claim_folder()
            files.write(self.folder / folders.ENDING_FILE, files.frame(msgspec.json.encode(ending)))
        self.ending = ending

    def release(self, *, finished: bool) -> None:
        """Give up the folder: remove it if `finished`, or else leave it to the next reporter."""
        with self._mutex:
            for segment in self._segments:
                if not segment.on_disk:  # The disk may have room again.
                    segment.on_disk = self._write(segment, segment.records or [], new_file=True)
            if not self.on_disk:
                self._warnings.lose("unsaved", "closed with records neither delivered nor spooled.")
            if self._folder_lock and finished:
                folders.remove(self.folder, self._folder_lock)
            elif self._folder_lock:
                self._folder_lock.release()

    def _read(self, segment: Segment) -> list[bytes]:
        if segment.records is not None:
            return segment.records
        try:
            records = folders.read_records(segment.path, self._warnings)
        except OSError as error:
            self._warnings.lose("unreadable", f"skipped part of the spool: {error}.")
            return []
        if sum(map(len, records)) < segment.size:  # It was deleted while it was being filled.
            self._warnings.lose("damage", f"part of {segment.path} is gone. The rest is sent.")
        return records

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
            fate = "and are lost when the job ends" if self._offline else "and are still sent"
            self._warnings.warn(
                "disk",
                f"can't write the spool in {self.folder.parent} ({error}). Records wait in memory "
                f"{fate}. Free some space, or set RLVITALS_SPOOL_DIR.",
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
            files.write(hidden / folders.OWNER_FILE, self._header, "wb")
            self._folder_lock = files.Lock(hidden / folders.OWNER_FILE)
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
            synced = self._offline and on_disk and not segment.path.exists()
            self._delete(segment)
            if not synced:
                cure = "Run `rlvitals sync`" if self._offline else "Check the sidecar"
                self._warnings.lose(
                    "spool full",
                    f"the backlog passed {limit / 2**20:g} MiB {where}, so its oldest records are "
                    f"being dropped. {cure}.",
                )

    def _delete(self, segment: Segment) -> None:
        with contextlib.suppress(OSError):
            segment.path.unlink()
        self._segments.remove(segment)
        if segment is self._filling:
            self._filling = None
        self.settled = self._segments[0].first if self._segments else self.appended

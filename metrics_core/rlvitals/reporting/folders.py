"""A sender's folder in the spool, as others find it: who wrote it, what it holds, and how it ended.

A reporter holds a lock on the file `owner` in its folder, and touches that file while it lives. A
folder whose reporter is gone is an orphan, which any reporter of the run may send.
"""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.reporting import files
from rlvitals.reporting.identity import Identity
from rlvitals.warn_once import WarnOnce

VERSION = 2
OWNER_FILE, ENDING_FILE, CONFIG_FILE = "owner", "ended", "config"
TOUCH_SECONDS = 10.0
UNREADABLE = (
    "{path} can't be sent: it is damaged, or a newer rlvitals wrote it. "
    "Upgrade rlvitals, or delete that folder."
)

_UNTOUCHED_SECONDS = 60.0
_CLOSED_FILE = "closed"
"""What version 1 had in place of `ENDING_FILE`. It is empty, and means a clean end."""
_SEGMENT_FILES = "*.records"
_FOLDER_NAME = re.compile(r"\d{16}\..+")
_HASHED_NAME = re.compile(r"[^.].*[0-9a-f]{12}")
"""How the folders of both runs and senders are named."""
_HEADER_PREFIX = b'{"spool":'


class SpoolHeader(msgspec.Struct, omit_defaults=True):
    """The first frame of `owner` and of each segment.

    Attributes:
        spool: The format's version.
        offline: The reporter sends nothing itself, so it never reads a segment again.
    """

    spool: int
    sender: Identity
    offline: bool = False


class SenderEnding(msgspec.Struct, omit_defaults=True):
    """How a sender ended, as the fields of its last push. It appends nothing after this."""

    closed: bool = False
    error: str | None = None
    next_seq: int | None = None

    @property
    def is_news(self) -> bool:
        """Whether to push it. One that says nothing of the end would pass for a heartbeat."""
        return self.closed or bool(self.error)


@dataclass
class SpoolFolder:
    """A folder whose header could be read."""

    path: Path
    header: SpoolHeader

    def segments(self) -> list[Path]:
        return segment_files(self.path)

    def ending(self) -> SenderEnding | None:
        """None if the reporter is running, or was killed."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(_first_frame(self.path / ENDING_FILE), type=SenderEnding)
        return SenderEnding(closed=True) if (self.path / _CLOSED_FILE).exists() else None

    def config(self) -> FlatConfig | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(_first_frame(self.path / CONFIG_FILE), type=FlatConfig)
        return None

    def is_in_use(self) -> bool:
        """Whether its reporter is running, or another reporter is sending it."""
        try:
            touched = (self.path / OWNER_FILE).stat().st_mtime
        except OSError:
            return False
        with contextlib.suppress(OSError):  # The folder may be read-only.
            lock = files.Lock(self.path / OWNER_FILE)
            lock.release()
            if lock.busy:
                return True
        # A free lock proves nothing: on some shared file systems, each machine has its own locks.
        return time.time() - touched < _UNTOUCHED_SECONDS and not self.ending()


def folder_name(identity: Identity, unique: str) -> str:
    return f"{_launch_prefix(identity)}{identity.rank}.{unique}"


def segment_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_SEGMENT_FILES))


def find(root: Path, depth: int = 2) -> list[Path]:
    """The senders' folders in `root`: a whole spool, one run's folder, or one sender's.

    Raises an OSError if one can't be listed, which `glob` would hide.
    """
    paths = sorted(root.absolute().iterdir())
    if _FOLDER_NAME.fullmatch(root.absolute().name):
        return [root.absolute()]
    found = []
    for path in paths:
        if depth and _HASHED_NAME.fullmatch(path.name) and path.is_dir():
            with contextlib.suppress(FileNotFoundError):  # Its reporter has just removed it.
                found += find(path, depth - 1)
    return found


def read_folder(path: Path, warnings: WarnOnce | None = None) -> SpoolFolder | None:
    """Every segment starts with the header, as `owner` does, so any one intact copy will do."""
    segments = segment_files(path)
    for file in [*segments, path / OWNER_FILE]:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            header = msgspec.json.decode(_first_frame(file), type=SpoolHeader)
            if header.spool <= VERSION:
                return SpoolFolder(path, header)
    if segments and warnings:
        warnings.warn("foreign", UNREADABLE.format(path=path))
    return None


def read_records(path: Path, warnings: WarnOnce, *, growing: bool = False) -> list[bytes]:
    """Read a segment's file, skipping its header and any damaged frame.

    If it may be `growing`, its last frame may be half written, which is no damage.
    """
    data = path.read_bytes()
    payloads, damaged = files.unframe(data[: data.rfind(b"\n") + 1] if growing else data)
    if damaged:
        warnings.lose("damage", f"skipped a torn or corrupt part of {path}. The rest is sent.")
    # A write that was tried again after a full disk may have repeated some.
    return [each for each in dict.fromkeys(payloads) if not each.startswith(_HEADER_PREFIX)]


def first_record_time(path: Path) -> float:
    """When a segment was begun, by its sender's clock. Zero if that can't be read."""
    with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
        file.readline()
        return msgspec.json.decode(_payload(file.readline()), type=wire.Record).time or 0.0
    return 0.0


def orphans(
    own: list[Path], identity: Identity, warnings: WarnOnce
) -> Iterator[tuple[SpoolFolder, files.Lock]]:
    """Lock the abandoned folders beside a reporter's `own`, one at a time, earliest attempt first.

    On a shared disk, every rank probing every other's lock would be quadratic. So a reporter that
    finds a lower rank of its launch alive leaves the other ranks' folders to it. On a node's own
    disk the lowest rank there probes them all, whichever ranks the node had before.
    """
    try:
        paths = sorted(own[0].parent.iterdir())
    except OSError:
        return
    prefix = _launch_prefix(identity)
    deferring = adopted = False
    for path in paths:
        if path in own or not path.name[0].isdigit():
            continue
        digits = path.name.removeprefix(prefix).partition(".")[0]
        peer = int(digits) if path.name.startswith(prefix) and digits.isdecimal() else None
        if deferring and peer not in (None, identity.rank):
            continue
        try:
            lock = files.Lock(path / OWNER_FILE)
        except OSError:  # Not a spool, or just adopted by someone else.
            continue
        try:
            if not lock.held:
                # Others may have taken this reporter's lock on an orphan for a live rank's, and
                # left the rest to it.
                deferring |= peer is not None and peer < identity.rank and not adopted
            elif folder := read_folder(path, warnings):
                adopted |= peer is not None
                yield folder, lock
            else:
                remove(path, lock)
        finally:
            lock.release()


def remove(folder: Path, lock: files.Lock | None = None) -> None:
    """Remove a folder, unless it still holds records."""
    with contextlib.suppress(OSError):
        if not segment_files(folder):
            for name in (_CLOSED_FILE, ENDING_FILE, CONFIG_FILE, OWNER_FILE):
                (folder / name).unlink(missing_ok=True)
    if lock:
        lock.release()  # NFS keeps a deleted file in its folder while it is open.
    with contextlib.suppress(OSError):
        folder.rmdir()


def _first_frame(path: Path) -> bytes:
    with path.open("rb") as file:
        return _payload(file.readline())


def _payload(line: bytes) -> bytes:
    """Empty if the frame is damaged."""
    return b"".join(files.unframe(line)[0][:1])


def _launch_prefix(identity: Identity) -> str:
    """How the folders of one launch and role begin. They sort by attempt."""
    return f"{identity.attempt:016d}.{files.safe_name(identity.role)}."

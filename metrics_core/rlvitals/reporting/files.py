"""The spool's file operations: private files, safe names, locks, and checksummed frames."""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import zlib
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_FRAME_START = b"\x1e"
"""Begins a frame. JSON never holds this byte, so a reader can resynchronise after any damage."""


def default_root() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if state.is_absolute():
        return state / "rlvitals" / "spool"
    try:
        return Path.home() / ".local" / "state" / "rlvitals" / "spool"
    except RuntimeError:  # A container's user may have no home.
        return Path(tempfile.gettempdir()) / f"rlvitals-spool-{os.getuid()}"


def safe_name(text: str) -> str:
    """A file name that is readable, and distinct for each text even where case is ignored."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', text)[:40]}-{digest}"


def run_folder(root: Path, run: str) -> Path:
    return root / safe_name(run)


def make_folder(folder: Path) -> None:
    """Make `folder` and its parents private. `mkdir(parents=True)` would leave parents open."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)


def write(path: Path, data: bytes, mode: str = "ab") -> None:
    """Append to a file that only its owner can read, or replace its content with mode `wb`."""
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def frame(payload: bytes) -> bytes:
    """Lay out the start byte, the CRC-32 in 8 hex digits, a space, the payload and a newline."""
    return b"%b%08x %b\n" % (_FRAME_START, zlib.crc32(payload), payload)


def unframe(data: bytes) -> tuple[list[bytes], bool]:
    """Return the payloads whose checksums match, and whether any part of `data` was damaged."""
    payloads, intact_bytes = [], 0
    for piece in data.split(_FRAME_START):
        payload = piece[9:].partition(b"\n")[0]
        if payload and piece[:8] == b"%08x" % zlib.crc32(payload):
            payloads.append(payload)
            intact_bytes += len(payload) + len(frame(b""))
    return payloads, intact_bytes < len(data)


_locks: set["Lock"] = set()


class Lock:
    """A lock on a file, which ends with the process that took it.

    `filelock` won't do here: a forked data loader would keep the lock after its trainer died, or
    release it while its trainer lived.

    Attributes:
        held: False if someone else has it, or the file system can't lock.
        busy: Someone else has it.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _locks.add(self)
        self.held = self.busy = False
        if sys.platform != "win32":
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.held = True
            except OSError as error:
                self.busy = isinstance(error, BlockingIOError)

    def release(self) -> None:
        with contextlib.suppress(KeyError, OSError):
            _locks.remove(self)  # Only the first caller gets past this.
            os.close(self._descriptor)


def _leave_locks_to_parent() -> None:
    """Close a forked child's copies of the descriptors. The parent keeps its locks."""
    for lock in list(_locks):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_locks_to_parent)

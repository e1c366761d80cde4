"""Sampled rollouts that the sidecar has not acknowledged. Their budget is apart from the records'.

Each file is one whole upload, which the sidecar takes only once. So anyone may send it, and no lock
is needed.
"""

import contextlib
import os
import re
import shutil
import threading
import time
from pathlib import Path

from rlvitals.reporting import files
from rlvitals.reporting.identity import Identity
from rlvitals.warn_once import WarnOnce

MAX_DISK_BYTES = 256 * 2**20
MAX_FILES = 2_000
"""Both are for all of a run's ranks that share the disk."""
MAX_MEMORY_BYTES = 32 * 2**20
RESERVED_DISK_BYTES = 256 * 2**20
"""Rollouts leave this much of the disk free, for the statistics."""

_FOLDER = "rollouts"
_FILE_NAME = re.compile(r"\d{20}\.(?P<size>\d+)\..+\.upload")
_EARLIEST_KEPT = 8
"""Most causes of mismatch are there from the start, so the first uploads are dropped last."""


def find(root: Path) -> list[Path]:
    """The uploads in a whole spool or in one run's folder, oldest first."""
    found = [*root.glob(f"{_FOLDER}/*.upload"), *root.glob(f"*/{_FOLDER}/*.upload")]
    return sorted(found, key=lambda path: path.name)


def read(path: Path) -> bytes | None:
    """An upload's body. None if it is damaged."""
    return next(iter(files.unframe(path.read_bytes())[0]), None)


def delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class RolloutSpool:
    """One rank's uploads, with those of its earlier launches. One thread adds, another takes."""

    def __init__(self, root: Path, identity: Identity, warnings: WarnOnce) -> None:
        self._folder = files.run_folder(root, identity.run) / _FOLDER
        self._suffix = f".{files.safe_name(identity.role)}.{identity.rank}.upload"
        self._own_suffix = f".{os.urandom(6).hex()}{self._suffix}"
        self._warnings = warnings
        self._in_memory: dict[str, bytes] = {}
        self._undeletable: set[str] = set()
        self._mutex = threading.Lock()

    def add(self, body: bytes) -> None:
        name = f"{time.time_ns():020d}.{len(body)}{self._own_suffix}"
        try:
            self._write(name, body)
        except OSError as error:
            self._warnings.warn(
                "rollouts on disk",
                f"can't spool rollouts in {self._folder} ({error}), so the latest few wait in "
                "memory. Free some space, or set RLVITALS_SPOOL_DIR.",
            )
            with self._mutex:
                self._in_memory[name] = body
                while sum(map(len, self._in_memory.values())) > MAX_MEMORY_BYTES:
                    del self._in_memory[min(self._in_memory)]
        else:
            self._keep_within_budget()

    def waiting(self) -> list[str]:
        """The uploads' names, oldest first."""
        on_disk = {name for name in self._names() if name.endswith(self._suffix)}
        with self._mutex:
            return sorted({*self._in_memory, *on_disk} - self._undeletable)

    def is_own(self, name: str) -> bool:
        return name.endswith(self._own_suffix)

    def body(self, name: str) -> bytes | None:
        """None if it is damaged, or has been dropped or sent meanwhile."""
        with contextlib.suppress(OSError):
            return self._in_memory.get(name) or read(self._folder / name)
        return None

    def discard(self, name: str) -> None:
        with self._mutex:
            if self._in_memory.pop(name, None):
                return
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError:
            self._undeletable.add(name)

    def _names(self) -> list[str]:
        try:
            names = os.listdir(self._folder)  # noqa: PTH208 (making thousands of paths is slow)
            return sorted(filter(_FILE_NAME.fullmatch, names))
        except OSError:
            return []

    def _write(self, name: str, body: bytes) -> None:
        files.make_folder(self._folder)
        if shutil.disk_usage(self._folder).free < RESERVED_DISK_BYTES + len(body):
            raise OSError(f"its last {RESERVED_DISK_BYTES // 2**20} MiB are left for statistics")
        partial = self._folder / f".{self._own_suffix}.partial"
        try:
            files.write(partial, files.frame(body), "wb")
            partial.rename(self._folder / name)
        finally:
            delete(partial)

    def _keep_within_budget(self) -> None:
        """A name holds its file's size, so that one listing is enough."""
        sizes = {name: int(name.split(".")[1]) for name in self._names()}
        names, total = list(sizes), sum(sizes.values())
        for name in names[_EARLIEST_KEPT:] + names[:_EARLIEST_KEPT][::-1]:
            if total <= MAX_DISK_BYTES and len(sizes) <= MAX_FILES:
                return
            total -= sizes.pop(name)
            delete(self._folder / name)
            self._warnings.warn(
                "rollout spool full",
                "the spool is full of rollouts, so it keeps only the first and the latest. "
                "Statistics are not affected. Check the sidecar, or run `rlvitals sync`.",
            )

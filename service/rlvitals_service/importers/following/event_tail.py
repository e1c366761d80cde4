"""The new events of a TensorBoard file or folder."""

import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rlvitals_service.importers.event_file import DamagedEventError, whole_events
from rlvitals_service.importers.input_file import InputFile

_EVENTS_AT_ONCE = 2000
_MARK_BYTES = 32  # These hold the first event's time.

logger = logging.getLogger(__name__)

NumberedEvent = tuple[int, Any]


class EventPosition(msgspec.Struct):
    """How far an event file has been read. It is stored by field name."""

    offset: int = 0
    events: int = 0


@dataclass
class NewEvents(InputFile):
    """A file or folder that seems to hold only these events."""

    events: dict[Path, list[NumberedEvent]] = field(default_factory=dict)

    def numbered_events(self, event_file: Path) -> Iterator[NumberedEvent]:
        return iter(self.events.get(event_file, ()))


class EventTail:
    """Reads on from `positions`, which it keeps up to date.

    They are keyed by a file's folder and first bytes. So a file that is renamed, or that rsync is
    copying under another name, is not read again, and one that is written anew is.
    """

    def __init__(self, path: Path, positions: dict[str, EventPosition]) -> None:
        self._path, self._positions = path, positions
        self._sizes: dict[Path, int] = {}
        self._done: dict[Path, tuple[int, int]] = {}
        self.is_behind = False

    def read(self) -> NewEvents:
        """The next events of the first file that has any."""
        # A file's name starts with the time when it was opened.
        files = sorted(self._path.rglob("*tfevents*")) if self._path.is_dir() else [self._path]
        self.is_behind = False
        for file in filter(Path.is_file, files):
            status = file.stat()
            if self._done.get(file) == (version := (status.st_size, status.st_mtime_ns)):
                continue
            is_quiet = self._sizes.get(file) == status.st_size
            self._sizes[file] = status.st_size
            events, is_done = self._read_file(file, is_quiet)
            if is_done:
                self._done[file] = version
            self.is_behind = bool(events) or not is_done
            if self.is_behind:  # A later file has to wait, because it may be a resume.
                return NewEvents(self._path, events={file: events} if events else {})
        return NewEvents(self._path)

    def _read_file(self, file: Path, is_quiet: bool) -> tuple[list[NumberedEvent], bool]:
        """Whole steps' events, and whether they are all that the file has."""
        with file.open("rb") as content:
            if len(start := content.read(_MARK_BYTES)) < _MARK_BYTES:
                return [], True
        key = f"{file.parent.resolve()}:{zlib.crc32(start)}"
        position = self._positions.setdefault(key, EventPosition())
        found: list[tuple[Any, int]] = []
        step_start, is_done = 0, is_quiet
        try:
            for event, end in whole_events(file, position.offset):
                if found and event.step != found[-1][0].step:
                    step_start = len(found)
                    if step_start >= _EVENTS_AT_ONCE:
                        is_done = False
                        break
                found.append((event, end))
        except DamagedEventError:
            number = position.events + len(found) + 1
            logger.warning("%s, event %d is damaged. The rest is left out.", file, number)
        if not is_done:  # More of the last step may be on its way.
            del found[step_start:]
        events = list(enumerate((event for event, _ in found), position.events + 1))
        if found:
            position.offset, position.events = found[-1][1], events[-1][0]
        return events, is_done

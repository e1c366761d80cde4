"""The new whole lines of a text file that may be rotated, truncated or replaced."""

import codecs
import io
import logging
import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from rlvitals_service.importers.input_file import InputFile, clean_line

_READ_BYTES = 2**20
_LONGEST_LINE_BYTES = 2**24
_MARK_BYTES = 1024

logger = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    text: str


class TextPosition(msgspec.Struct):
    """How far a file has been read. It is stored by field name.

    Attributes:
        mark: A checksum of the file's first bytes and of those before `offset`. It tells whether
            a file is still the one that was read, which its name, inode and size don't.
        encoding: None while the file has been plain ASCII.
    """

    offset: int = 0
    lines: int = 0
    mark: int = 0
    encoding: str | None = None


class TextTail:
    """Reads on from `position`, which it keeps up to date."""

    def __init__(self, path: Path, position: TextPosition, encoding: str | None) -> None:
        self._path, self._given_encoding = path, encoding
        self.position = position
        self._file: BinaryIO | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def read(self) -> list[Line]:
        """The next lines, or none at the end. A line numbered 1 starts another file."""
        if self._file and not self._continues(self._file):
            self.close()
        if not (self._file or self._find()):
            return []
        lines = self._read_on()
        return self._read_on() if not lines and self._move_on() else lines

    def _find(self) -> bool:
        """Open the file that was being read, wherever rotation has put it, or else the new one."""
        rotated = self._rotated()[::-1] if self.position.offset else []
        for path in (self._path, *rotated):
            if file := _open(path):
                if self._continues(file):
                    self._file = file
                    return True
                file.close()
        if file := _open(self._path):
            self._start(file)
        return file is not None

    def _move_on(self) -> bool:
        """At the end of a file that has lost its name, go to the one that came after it."""
        assert self._file
        old = os.fstat(self._file.fileno())
        try:
            current = self._path.stat()
        except FileNotFoundError:
            return False
        # Until the new file has text, the trainer may still be writing to the old one.
        if os.path.samestat(old, current) or not current.st_size:
            return False
        later = (path for path in self._rotated() if path.stat().st_mtime_ns > old.st_mtime_ns)
        if not (file := _open(next(later, self._path))):
            return False
        if self._continues(file):  # A longer copy was put in its place, as rsync does.
            self.close()
            self._file = file
            return True
        if os.fstat(self._file.fileno()).st_size > old.st_size:
            file.close()
            return True
        if old.st_size > self.position.offset:
            logger.warning("%s was rotated in the middle of a line, which is left out.", self._path)
        self._start(file)
        return True

    def _start(self, file: BinaryIO) -> None:
        if self.position.offset:
            logger.info("%s was rotated or rewritten. Reading it from its start.", self._path)
        self.close()
        self._file, self.position = file, TextPosition()

    def _rotated(self) -> list[Path]:
        """Files such as `train.log.1` and `train.log-20260131`, oldest first."""
        name = re.compile(re.escape(self._path.name) + r"[._-]\d[\d._-]*")
        found = [path for path in self._path.parent.glob("*") if name.fullmatch(path.name)]
        return sorted(found, key=lambda path: path.stat().st_mtime_ns)

    def _continues(self, file: BinaryIO) -> bool:
        return _mark(file, self.position.offset) == self.position.mark

    def _read_on(self) -> list[Line]:
        assert self._file
        position, descriptor = self.position, self._file.fileno()
        size = _READ_BYTES
        while True:
            data = os.pread(descriptor, size, position.offset)
            encoding = self._encoding(data)
            if end := _end_of_lines(data, encoding):
                break
            if len(data) < size:
                return []
            if size < _LONGEST_LINE_BYTES:
                size *= 2
            else:  # No trainer logs such a line. It is a hole that truncation left, or a dump.
                self._advance(size)
        mark = _mark(self._file, position.offset + end)
        if not self._continues(self._file):  # It was truncated a moment ago.
            return []
        text = io.StringIO(data[:end].decode(encoding, "replace"), newline=None)
        lines = [
            Line(number, clean_line(line.lstrip("\0")))
            for number, line in enumerate(text, position.lines + 1)
        ]
        if not _is_plain(data[:end]):
            position.encoding = encoding
        position.offset, position.mark = position.offset + end, mark
        position.lines += len(lines)
        return lines

    def _advance(self, size: int) -> None:
        assert self._file
        self.position.offset += size
        self.position.mark = _mark(self._file, self.position.offset)

    def _encoding(self, data: bytes) -> str:
        """The encoding in which to read `data`. For UTF-16 it names the byte order."""
        if self.position.encoding:
            return self.position.encoding
        file = InputFile(self._path, self._given_encoding)
        encoding = file.encoding_of(io.BytesIO(b"" if _is_plain(data) else data))
        if encoding == "utf-16":
            return "utf-16-be" if data.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
        return "utf-8" if encoding == "utf-8-sig" else encoding


def _open(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb", buffering=0)
    except FileNotFoundError:
        return None


def _is_plain(data: bytes) -> bool:
    """ASCII, and so not UTF-16 either."""
    return data.isascii() and b"\n\0" not in data and b"\0\n" not in data


def _mark(file: BinaryIO, offset: int) -> int:
    size = min(offset, _MARK_BYTES)
    first, last = (os.pread(file.fileno(), size, start) for start in (0, offset - size))
    return zlib.crc32(first + last)


def _end_of_lines(data: bytes, encoding: str) -> int:
    """Where the last whole line ends. A carriage return at the very end may be half of CRLF."""
    newline, carriage_return = "\n".encode(encoding), "\r".encode(encoding)
    width = len(newline)
    ends = [0]
    for ending, limit in ((newline, len(data)), (carriage_return, max(0, len(data) - width))):
        while (index := data.rfind(ending, 0, limit)) > 0 and index % width:
            limit = index + width - 1
        if index >= 0:
            ends.append(index + width)
    return max(ends)

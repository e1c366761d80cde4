"""The file that is being imported, and the messages that point at a place in it."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

from rlvitals.errors import SetupError
from rlvitals_service.decoding import detect_encoding
from rlvitals_service.importers.event_file import DamagedEventError, whole_events

_HEAD_LINES = 100
_GZIP_MAGIC = b"\x1f\x8b"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

logger = logging.getLogger(__name__)


class FilePlace(str):
    """A line of a file, as a message names it."""

    line: int


class PlacedError(SetupError):
    """A fault at one place in a file."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}")
        self.where = where


@dataclass
class InputFile:
    """A file or folder to import."""

    path: Path
    encoding: str | None = None
    _warned_of_invalid_bytes: bool = field(default=False, init=False)

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Streams the lines, without colour codes or Markdown fences. The last may lack its end."""
        encoding = self._own_encoding
        try:
            with self._open() as file, io.TextIOWrapper(file, encoding, "replace") as text:
                for number, line in enumerate(text, 1):
                    if "\ufffd" in line:
                        self._warn_of_invalid_bytes(number, encoding)
                    yield number, clean_line(line)
        except UnicodeError as error:
            raise self._encoding_error(str(error)) from None

    def numbered_events(self, event_file: Path) -> Iterator[tuple[int, Any]]:
        """Streams the TensorBoard events of this file, or of one in this folder."""
        number = end = 0
        try:
            for event, end in whole_events(event_file):  # noqa: B007
                number += 1
                yield number, event
        except DamagedEventError:
            where = f"{event_file}, event {number + 1}"
            raise error_at(where, "it is damaged. Copy the file again.") from None
        if end < event_file.stat().st_size:
            warn_cut_off(f"{event_file}, event {number + 1}")

    @cached_property
    def lines(self) -> list[str]:
        """All of the lines in memory, for a format that can't be read one line at a time."""
        return [line for _, line in self.numbered_lines()]

    def head(self) -> list[tuple[int, str]]:
        """The first numbered lines that are not empty, where a header or JSON has to start."""
        filled = ((number, line) for number, line in self.numbered_lines() if line.strip())
        return list(islice(filled, _HEAD_LINES))

    def at(self, line_number: int) -> str:
        place = FilePlace(f"{self.path}, line {line_number}")
        place.line = line_number
        return place

    @property
    def is_part(self) -> bool:
        """Whether only the newest lines of a growing file are being read."""
        return False

    @property
    def is_compressed(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == _GZIP_MAGIC

    @property
    def run_name(self) -> str:
        """The file's name. Where every job's file has the same, it takes its folder's."""
        stem = Path(self.path.name.removesuffix(".gz")).stem
        if stem not in ("trainer_state", "logging"):
            return stem
        folders = (folder.name for folder in self.path.resolve().parents)
        return next(name for name in folders if not re.fullmatch(r"checkpoint-\d+", name)) or stem

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        opener = gzip.open if self.is_compressed else open
        try:
            with opener(self.path, "rb") as content:
                if content.read(4) in _WORKBOOK_MAGIC:
                    raise SetupError(
                        f"{self.path} is a workbook or an archive. Save the table as CSV."
                    )
                content.seek(0)
                yield cast(BinaryIO, content)
        except (EOFError, zlib.error) as error:
            raise SetupError(
                f"{self.path} is a damaged gzip file ({error}). Copy it again."
            ) from None

    @cached_property
    def _own_encoding(self) -> str:
        with self._open() as file:
            return self.encoding_of(file)

    def encoding_of(self, content: BinaryIO) -> str:
        """Python's standard name for the encoding that was given, or else for that of `content`."""
        if self.encoding:
            try:
                return codecs.lookup(io.TextIOWrapper(io.BytesIO(), self.encoding).encoding).name
            except (LookupError, ValueError):
                problem = f"{self.encoding!r} is not a known text encoding"
                raise self._encoding_error(problem) from None
        encoding = codecs.lookup(detect_encoding(content)).name
        # Any bytes pass for Windows-1252, so this may well be another country's encoding.
        if not encoding.startswith("utf"):
            logger.warning(
                "%s is not valid UTF-8, so it was read as Windows-1252. If names look wrong, "
                "give its encoding with --encoding.",
                self.path,
            )
        return encoding

    def _encoding_error(self, problem: str) -> SetupError:
        return SetupError(
            f"Can't read {self.path}: {problem}. Give the file's encoding with --encoding, "
            "such as utf-8, gbk or shift_jis."
        )

    def _warn_of_invalid_bytes(self, line_number: int, encoding: str) -> None:
        if not self._warned_of_invalid_bytes:
            self._warned_of_invalid_bytes = True
            logger.warning(
                "%s is not valid %s. Invalid bytes were read as U+FFFD. If names look wrong, give "
                "the file's encoding with --encoding.",
                self.at(line_number),
                encoding,
            )


def clean_line(line: str) -> str:
    """Without colour codes, and empty if it is a Markdown fence."""
    if "\x1b" in line:
        line = _TERMINAL_CODES.sub("", line)
    # Files joined with `cat` have a byte-order mark at the start of each part.
    line = line.lstrip("\ufeff")
    return "\n" if line.startswith("```") else line


def error_at(where: str, problem: str) -> SetupError:
    return PlacedError(where, problem)


def warn_cut_off(where: str) -> None:
    logger.warning("%s is cut off, and was left out.", where)


def warn_no_line_end(where: str) -> None:
    logger.warning("%s has no line end. If it was cut off, its last value is wrong.", where)

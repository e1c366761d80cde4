"""The file that is being imported, and the messages that point at a place in it."""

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

from rlvitals_service.decoding import detect_encoding
from rlvitals_service.errors import SetupError
from rlvitals_service.importers.event_file import DamagedEventError, whole_events

_HEAD_LINES = 100
_GZIP_MAGIC = b"\x1f\x8b"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

logger = logging.getLogger(__name__)


@dataclass
class InputFile:
    """A file or folder to import."""

    path: Path
    encoding: str | None = None
    _warned_of_invalid_bytes: bool = field(default=False, init=False)

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Streams the lines, without colour codes or Markdown fences. The last may lack its end."""
        encoding = self.encoding or self._detected_encoding
        try:
            with self._open() as file, io.TextIOWrapper(file, encoding, "replace") as text:
                for number, line in enumerate(text, 1):
                    if "\ufffd" in line:
                        self._warn_of_invalid_bytes(number, encoding)
                    # Files joined with `cat` have a byte-order mark at the start of each part.
                    line = _TERMINAL_CODES.sub("", line).lstrip("\ufeff")
                    yield number, "\n" if line.startswith("```") else line
        except (LookupError, ValueError) as error:
            is_known = isinstance(error, UnicodeError)
            problem = error if is_known else f"{encoding!r} is not a known text encoding"
            raise SetupError(
                f"Can't read {self.path}: {problem}. Give the file's encoding with --encoding, "
                "such as utf-8, gbk or shift_jis."
            ) from None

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
        return f"{self.path}, line {line_number}"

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
        with self.path.open("rb") as file:
            opener = gzip.open if file.read(2) == _GZIP_MAGIC else open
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
    def _detected_encoding(self) -> str:
        with self._open() as file:
            encoding = detect_encoding(file)
        # Any bytes pass for Windows-1252, so this may well be another country's encoding.
        if not encoding.startswith("utf"):
            logger.warning(
                "%s is not valid UTF-8, so it was read as Windows-1252. If names look wrong, "
                "give its encoding with --encoding.",
                self.path,
            )
        return encoding

    def _warn_of_invalid_bytes(self, line_number: int, encoding: str) -> None:
        if not self._warned_of_invalid_bytes:
            self._warned_of_invalid_bytes = True
            logger.warning(
                "%s is not valid %s. Invalid bytes were read as U+FFFD. If names look wrong, give "
                "the file's encoding with --encoding.",
                self.at(line_number),
                encoding.replace("_", "-"),
            )


def error_at(where: str, problem: str) -> SetupError:
    return SetupError(f"{where}: {problem}")


def warn_cut_off(where: str) -> None:
    logger.warning("%s is cut off, and was left out.", where)


def warn_no_line_end(where: str) -> None:
    logger.warning("%s has no line end. If it was cut off, its last value is wrong.", where)

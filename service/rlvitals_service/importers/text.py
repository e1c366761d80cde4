"""A file's lines, however it was saved, and the messages that point at one."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from rlvitals_service.errors import SetupError

Line = tuple[int, str]

_UNDECODED = re.compile("[\udc80-\udcff]+")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

logger = logging.getLogger(__name__)


def fault(where: str, problem: str) -> SetupError:
    return SetupError(f"{where}: {problem}")


def at(path: Path, number: int) -> str:
    return f"{path}, line {number}"


def report_cut(where: str) -> None:
    logger.warning("%s is cut off, and was left out.", where)


def report_unended(where: str) -> None:
    logger.warning("%s has no line end. If it was cut off, its last value is wrong.", where)


def lines(path: Path) -> Iterator[Line]:
    """Numbered lines without colour codes or Markdown fences. Only the last may lack its end."""
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, "rb") as file:
            start = file.read(4)
            if start in _WORKBOOKS:
                raise SetupError(f"{path} is a workbook or an archive. Save the table as CSV.")
            file.seek(0)
            encoding = json.detect_encoding(start)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors), 1):
                if not line.isascii():
                    line = _UNDECODED.sub(_as_windows_text, line).lstrip("\ufeff")
                if line.startswith("```"):
                    line = "\n"
                yield number, _TERMINAL_CODES.sub("", line) if "\x1b" in line else line
    except (EOFError, zlib.error) as error:
        raise SetupError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def _as_windows_text(match: re.Match[str]) -> str:
    return match[0].encode(errors="surrogateescape").decode("cp1252", "replace")


def is_blank(line: str) -> bool:
    """Whether a line of JSON Lines is empty or a comment."""
    return line.isspace() or not line or line.startswith(("#", "//"))

"""The file that is being imported, and the messages that point at a place in it."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from rlvitals_service.decoding import DecodingError, decode, detect_encoding
from rlvitals_service.errors import SetupError

_HEAD_LINES = 100
_GZIP_MAGIC = b"\x1f\x8b"
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

logger = logging.getLogger(__name__)


@dataclass
class InputFile:
    """A file or folder to import. Its text is read once, when a format first asks for it."""

    path: Path
    encoding: str | None = None

    @cached_property
    def lines(self) -> list[str]:
        """Without colour codes or Markdown fences. Only the last line may lack its line end."""
        text = _TERMINAL_CODES.sub("", self._text())
        # Files that were joined with `cat` have a byte-order mark at the start of each part.
        lines = (line.lstrip("\ufeff") for line in io.StringIO(text, newline=None))
        return ["\n" if line.startswith("```") else line for line in lines]

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(self.lines, 1)

    def head(self) -> list[tuple[int, str]]:
        """The first numbered lines that are not empty, where a header or JSON has to start."""
        filled = ((number, line) for number, line in self.numbered_lines() if line.strip())
        return list(islice(filled, _HEAD_LINES))

    def at(self, line_number: int) -> str:
        return f"{self.path}, line {line_number}"

    @property
    def run_name(self) -> str:
        """The file's name. Every trainer_state.json has the same, so that takes its folder's."""
        stem = Path(self.path.name.removesuffix(".gz")).stem
        if stem != "trainer_state":
            return stem
        folders = (folder.name for folder in self.path.resolve().parents)
        return next(name for name in folders if not re.fullmatch(r"checkpoint-\d+", name)) or stem

    def _text(self) -> str:
        data = self.path.read_bytes()
        if data.startswith(_GZIP_MAGIC):
            try:
                data = gzip.decompress(data)
            except (EOFError, zlib.error) as error:
                raise SetupError(
                    f"{self.path} is a damaged gzip file ({error}). Copy it again."
                ) from None
        if data.startswith(_WORKBOOK_MAGIC):
            raise SetupError(f"{self.path} is a workbook or an archive. Save the table as CSV.")
        encoding = self.encoding or detect_encoding(data)
        # Any bytes pass for Windows-1252, so this may well be another country's encoding.
        if not self.encoding and not encoding.startswith("utf"):
            logger.warning(
                "%s is not valid UTF-8, so it was read as Windows-1252. If names look wrong, "
                "give its encoding with --encoding.",
                self.path,
            )
        try:
            return decode(data, encoding)
        except DecodingError as error:
            raise SetupError(
                f"Can't read {self.path}: {error} Give the file's encoding with --encoding, "
                "such as utf-8, gbk or shift_jis."
            ) from None


def error_at(where: str, problem: str) -> SetupError:
    return SetupError(f"{where}: {problem}")


def warn_cut_off(where: str) -> None:
    logger.warning("%s is cut off, and was left out.", where)


def warn_no_line_end(where: str) -> None:
    logger.warning("%s has no line end. If it was cut off, its last value is wrong.", where)

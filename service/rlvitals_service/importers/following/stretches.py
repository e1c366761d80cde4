"""Reading a stretch of a file with the readers that take a whole one."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from rlvitals.errors import SetupError
from rlvitals_service.importers import formats, tensorboard
from rlvitals_service.importers.following.text_tail import Line
from rlvitals_service.importers.input_file import FilePlace, InputFile, PlacedError
from rlvitals_service.importers.rows import LocatedPush, LoggedRows

_KEPT_ROWS = 3
_KEPT_LINES = 1000
_KEPT_CHARACTERS = 2**19
_BAD_LINES_BEFORE_A_ROW = 20  # Text with more is not in the format that it resembles.

logger = logging.getLogger(__name__)

Found = LoggedRows | list[LocatedPush]


class Context(msgspec.Struct):
    """The lines that a reader needs to see again with new ones. It is stored by field name.

    Attributes:
        format: The description of the format that has given rows.
        header: What came before a table's first row.
        recent: The lines of the last few rows, and those since. A progress bar may hold the step.
        last_row: The number of the last line that gave a row, or 0 if none in this file has.
    """

    format: str | None = None
    header: list[Line] = []
    recent: list[Line] = []
    last_row: int = 0


@dataclass
class Stretch(InputFile):
    """A file that seems to hold only these lines. Messages give their true numbers."""

    content: list[Line] = field(default_factory=list)

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate((line.text for line in self.content), 1)

    @property
    def is_part(self) -> bool:
        return self.content[0].number > 1

    def at(self, line_number: int) -> str:
        return super().at(self.content[min(line_number, len(self.content)) - 1].number)


class StretchReader:
    """Finds the rows in each stretch of new lines, and keeps `context` up to date."""

    def __init__(self, path: Path, context: Context) -> None:
        self._path, self._context = path, context
        self.problem: str | None = None
        """Why the latest stretch gave no rows, while none has."""

    def read(self, new: list[Line]) -> Found:
        """The rows or pushes that these lines add. A line that can't be read costs only itself."""
        context = self._context
        if new[0].number == 1:
            context.recent, context.last_row = [], 0
        lines = [*context.recent, *new]
        # A rotated table goes on under its old header, unless it starts with one.
        if not context.last_row and context.header and _format_of(self._stretch(lines)):
            context.header = []
        found, lines = self._read_around_bad_lines(lines)
        if not isinstance(found, LoggedRows):
            numbers = [_line_of(where, new) for where, _ in found]
            context.last_row = max([context.last_row, *numbers])
            context.recent = [] if found else _last(lines)
            return found

        seen = lines
        rows = [(_line_of(row.where, new), row) for row in found.rows]
        numbers = sorted({number for number, _ in rows})
        if numbers and not (found.is_log or context.last_row or context.header):
            context.header = _first([line for line in lines if line.number < numbers[0]])
            lines = [line for line in lines if line.number >= numbers[0]]
        if len(numbers) > _KEPT_ROWS:
            # A table's row starts on its line, and a log's row ends on it.
            start = numbers[-_KEPT_ROWS - 1] + 1 if found.is_log else numbers[-_KEPT_ROWS]
            lines = [line for line in lines if line.number >= start]
        added = [row for number, row in rows if number > context.last_row]
        context.recent, context.last_row = _last(lines), max([context.last_row, *numbers])
        context.recent[:0] = self._landmarks(seen[: len(seen) - len(context.recent)])
        return replace(found, rows=added)

    def _landmarks(self, dropped: list[Line]) -> list[Line]:
        for each in formats.FORMATS:
            if each.landmarks and each.description == self._context.format:
                return [dropped[index] for index in each.landmarks([line.text for line in dropped])]
        return []

    def _read_around_bad_lines(self, lines: list[Line]) -> tuple[Found, list[Line]]:
        """What the lines hold, and the lines without those that had to be left out."""
        good, errors = lines, list[str]()
        has_rows = bool(self._context.last_row or self._context.header)
        while good and (has_rows or len(errors) <= _BAD_LINES_BEFORE_A_ROW):
            stretch = self._stretch([*self._context.header, *good])
            if not (file_format := _format_of(stretch, self._context.format if has_rows else None)):
                break
            try:
                found = whole(file_format.read(stretch))
            except SetupError as error:
                errors.append(str(error))
                bad = _line_of(error.where if isinstance(error, PlacedError) else "", good)
                rest = [line for line in good if line.number != bad]
                good = rest if len(rest) < len(good) else []
                continue
            if not (found.rows if isinstance(found, LoggedRows) else found) and not has_rows:
                break
            self._context.format, self.problem = file_format.description, None
            _warn(errors)
            return found, good
        if has_rows:
            _warn(errors)
            return [], good
        self.problem = errors[0] if errors else self.problem
        return [], lines

    def _stretch(self, lines: list[Line]) -> Stretch:
        return Stretch(self._path, content=lines)


def _format_of(stretch: Stretch, known: str | None = None) -> formats.FileFormat | None:
    """No format that is looser than the `known` one: a console log can hold tables and JSON."""
    for each in formats.FORMATS:
        if each.read is not tensorboard.read and each.matches(stretch):
            return each
        if each.description == known:
            break
    return None


def whole(found: LoggedRows | Iterator[LocatedPush]) -> Found:
    """Read to the end, so that any error is raised now."""
    return replace(found, rows=list(found.rows)) if isinstance(found, LoggedRows) else list(found)


def _warn(errors: list[str]) -> None:
    for error in errors:
        logger.warning("Left out: %s", error)


def _line_of(where: str, lines: list[Line]) -> int:
    """A single line of JSON is read as a document, whose places are not lines."""
    if isinstance(where, FilePlace):
        return where.line
    return next((line for line in reversed(lines) if line.text.strip()), lines[-1]).number


def _first(lines: list[Line]) -> list[Line]:
    size = 0
    for count, line in enumerate(lines):
        size += len(line.text)
        if count == _KEPT_LINES or size > _KEPT_CHARACTERS:
            return lines[:count]
    return lines


def _last(lines: list[Line]) -> list[Line]:
    return _first(lines[: -_KEPT_LINES - 1 : -1])[::-1]

"""CSV and other delimited tables: finding the header and the delimiter, and splitting rows."""

import csv
from collections.abc import Iterator
from itertools import chain, islice, pairwise

from rlvitals_service.importers import json_text, tables
from rlvitals_service.importers.input_file import (
    InputFile,
    error_at,
    warn_cut_off,
    warn_no_line_end,
)
from rlvitals_service.importers.rows import LoggedRows

_DELIMITERS = ",;\t|"


def matches(file: InputFile) -> bool:
    return bool(_possible_headers(file))


def read(file: InputFile) -> LoggedRows:
    # A title may mention a step too, so the header is the widest such line, and then the first.
    _, start, delimiter = max(_possible_headers(file), key=lambda h: (h[0], -h[1], h[2]))
    table = _split_rows(file, start, delimiter)
    return LoggedRows(tables.rows(table, file.run_name, delimiter), is_log=False)


def _possible_headers(file: InputFile) -> list[tuple[int, int, str]]:
    """The width, line number and delimiter of each line that names a step column."""
    json_start = json_text.first_line(file)
    return [
        (sum(map(bool, cells)), number, delimiter)
        for number, line in file.head()
        if json_start is None or number < json_start
        for delimiter in _DELIMITERS
        if len(cells := _split(line, delimiter)) > 1
        and any(tables.column_key(cell) in tables.STEP_COLUMNS for cell in cells)
    ]


class _Lines:
    """Streams the lines from `start` on to a CSV reader, and keeps those of its current row."""

    def __init__(self, file: InputFile, start: int) -> None:
        self._lines = (line for _, line in islice(file.numbered_lines(), start - 1, None))
        self._row: list[str] = []
        self.is_at_end = False

    def __iter__(self) -> Iterator[str]:
        for line, following in pairwise(chain(self._lines, [""])):
            self._row.append(line)
            self.is_at_end = not following
            yield line

    def take_row(self) -> list[str]:
        row, self._row = self._row, []
        return row


def _split_rows(file: InputFile, start: int, delimiter: str) -> Iterator[tables.LocatedCells]:
    """The rows under the header on line `start`, without blanks, comments or repeated headers."""
    lines = _Lines(file, start)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        header = [_column_name(cell) for cell in next(reader)]
        named = [name for name in header if name]
        if repeated := next((name for name in named if named.count(name) > 1), None):
            raise error_at(file.at(start), f"two columns are {repeated!r}. Rename or drop one.")
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        lines_read = len(lines.take_row())
        for cells in reader:
            # A quoted cell may hold line breaks, so a row can span several lines.
            where, row_lines = file.at(start + lines_read), lines.take_row()
            lines_read = reader.line_num
            if not "".join(cells).strip() or list(map(_column_name, cells)) == header:
                continue
            if row_lines[0].startswith("#") and len(cells) < width:
                continue
            is_last, has_line_end = lines.is_at_end, row_lines[-1].endswith("\n")
            open_quote = is_last and '"' in row_lines[0] and "".join(row_lines).count('"') % 2 == 1
            if (
                is_last
                and not has_line_end
                and len(row_lines) == 1
                and (len(cells) < width or open_quote)
            ):
                warn_cut_off(where)
                return
            if open_quote and len(row_lines) > 1:
                raise error_at(where, "a quotation mark is never closed. Close or remove it.")
            if len(cells) < width or "".join(cells[width:]).strip():
                raise error_at(
                    where,
                    f"it has {len(cells)} cells, and the header on line {start} has {width}. "
                    f"Give each column a cell, and quote any that holds {delimiter!r}.",
                )
            if is_last and not has_line_end and not row_lines[-1].endswith('"'):
                warn_no_line_end(where)
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        where = file.at(start + reader.line_num - 1)
        raise error_at(where, f"it is not CSV ({error}). Check its quotation marks.") from None


def _column_name(cell: str) -> str:
    return cell.replace("\u00a0", " ").strip()


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []

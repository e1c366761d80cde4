"""CSV and its kin: finding the header and the delimiter, and splitting rows."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlvitals_service.importers import tables, text

_DELIMITERS = ",;\t|"


def find_header(head: Sequence[text.Line]) -> tuple[int, str] | None:
    """The number and delimiter of the widest line that names a step column. Titles may lead it."""
    found = [
        (sum(map(bool, cells)), -number, delimiter)
        for number, line in head
        for delimiter in _DELIMITERS
        if len(cells := _split(line, delimiter)) > 1
        and any(tables.key(cell) in tables.STEP_COLUMNS for cell in cells)
    ]
    return (-max(found)[1], max(found)[2]) if found else None


def read(path: Path, start: int, delimiter: str) -> Iterator[tables.Cells]:
    lines = [line for number, line in text.lines(path) if number >= start]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ended = lines[-1].endswith("\n")
    try:
        header = [_name(cell) for cell in next(reader)]
        named = [name for name in header if name]
        if twice := next((name for name in named if named.count(name) > 1), None):
            raise text.fault(
                text.at(path, start), f"two columns are {twice!r}. Rename or drop one."
            )
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        first = reader.line_num
        for cells in reader:
            where, source = text.at(path, start + first), lines[first : reader.line_num]
            first = reader.line_num
            if not "".join(cells).strip() or list(map(_name, cells)) == header:
                continue
            if source[0].startswith("#") and len(cells) < width:
                continue
            is_last = first == len(lines)
            open_quote = is_last and '"' in source[0] and "".join(source).count('"') % 2 == 1
            if is_last and not ended and len(source) == 1 and (len(cells) < width or open_quote):
                text.report_cut(where)
                return
            if open_quote and len(source) > 1:
                raise text.fault(where, "a quotation mark is never closed. Close or remove it.")
            if len(cells) < width or "".join(cells[width:]).strip():
                raise text.fault(
                    where,
                    f"it has {len(cells)} cells, and the header on line {start} has {width}. "
                    f"Give each column a cell, and quote any that holds {delimiter!r}.",
                )
            if is_last and not ended and not source[-1].endswith('"'):
                text.report_unended(where)
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        where = text.at(path, start + reader.line_num - 1)
        raise text.fault(where, f"it is not CSV ({error}). Check its quotation marks.") from None


def _name(cell: str) -> str:
    return cell.replace("\u00a0", " ").strip()


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []

"""JSON rows: one to a line, in a list, or in the `log_history` of TRL's trainer_state.json."""

from collections.abc import Iterable, Iterator
from typing import Any

from rlvitals import dialects
from rlvitals_service.importers import json_text, push_lines, swift, tables
from rlvitals_service.importers.input_file import InputFile, error_at
from rlvitals_service.importers.rows import LocatedPush, LoggedRow, LoggedRows

_MAX_DEPTH = 8


def matches(file: InputFile) -> bool:
    return json_text.first_line(file) is not None


def read(file: InputFile) -> LoggedRows | Iterator[LocatedPush]:
    start = json_text.first_line(file) or 1
    document = json_text.read_document(file, start)
    if isinstance(document, dict) and "log_history" in document:
        history = _entries(file, document["log_history"])
        return LoggedRows(_rows(file, history), is_log=True, dialect=dialects.TRL)
    if document is None:
        is_log = any(swift.STEP_COLUMN in line for _, line in file.head())
        return LoggedRows(_rows(file, json_text.read_lines(file, start)), is_log=is_log)
    entries = _entries(file, document)
    if any(isinstance(each, dict) and isinstance(each.get("records"), list) for _, each in entries):
        return push_lines.from_json(entries)
    return LoggedRows(_rows(file, entries), is_log=False)


def _entries(file: InputFile, value: Any) -> list[tuple[str, Any]]:
    """The items of a list, each with its place. Any other value counts as a list of one."""
    items = value if isinstance(value, list) else [value]
    return [(f"{file.path}, entry {number}", item) for number, item in enumerate(items, 1)]


def _rows(file: InputFile, entries: Iterable[tuple[str, Any]]) -> Iterator[LoggedRow]:
    return tables.rows((_cells(where, entry) for where, entry in entries), file.run_name)


def _cells(where: str, row: Any) -> tables.LocatedCells:
    if not isinstance(row, dict):
        raise error_at(where, 'it is not a row. Give an object like {"step": 1, "loss": 0.5}.')
    if isinstance(row.get("data"), dict):  # As verl's file logger writes it.
        row = {**row.pop("data"), **row}
    return where, dict(_flatten(row, "", _MAX_DEPTH))


def _flatten(row: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    """`{"time": {"generate": 2}}` becomes the column `time/generate`."""
    for name, value in row.items():
        if isinstance(value, dict) and depth:
            yield from _flatten(value, f"{prefix}{name}/", depth - 1)
        else:
            yield prefix + name.strip(), value

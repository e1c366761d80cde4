"""JSON rows: one to a line, in a list, or in the `log_history` of TRL's trainer_state.json."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvitals_service.importers import text
from rlvitals_service.importers.tables import Cells

_MAX_DEPTH = 8
_ROWS_START = re.compile(r'^\s*\[\s*|(?P<history>"log_history")\s*:\s*\[\s*')
_COMMA = re.compile(r"\s*,\s*")
_UNFINISHED = re.compile(r"[^\]}\n]*\s*")


def document(path: Path, start: int) -> Any:
    """The whole file as one value. None if it has a value on each line."""
    lines = [line for number, line in text.lines(path) if number >= start]
    whole = "".join(lines)
    try:
        return json.loads(whole)
    except (ValueError, RecursionError) as error:
        if lines[0].rstrip().endswith("}"):
            return None
        where = text.at(path, start - 1 + getattr(error, "lineno", 1))
        is_cut = isinstance(error, json.JSONDecodeError) and _UNFINISHED.fullmatch(whole, error.pos)
        if not (is_cut and (kept := _before_cut(whole))):
            raise text.fault(where, _not_json(error)) from None
        text.report_cut(text.at(path, start - 1 + len(lines)))
        return kept


def _before_cut(whole: str) -> Any:
    """The complete rows of a list, or of a `log_history`, that breaks off."""
    rows = []
    start = before = _ROWS_START.search(whole)
    with suppress(ValueError):
        while before:
            row, end = json.JSONDecoder().raw_decode(whole, before.end())
            rows.append(row)
            before = _COMMA.match(whole, end)
    return {"log_history": rows} if rows and start and start["history"] else rows


def of_list(path: Path, rows: Any) -> Iterator[Cells]:
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _cells(f"{path}, entry {number}", row)


def of_lines(path: Path, start: int) -> Iterator[Cells]:
    for number, line in text.lines(path):
        if number < start or text.is_blank(line):
            continue
        where = text.at(path, number)
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.endswith("\n"):
                raise text.fault(where, _not_json(error)) from None
            text.report_cut(where)
        else:
            yield _cells(where, row)


def _not_json(error: Exception) -> str:
    return f"it is not JSON ({getattr(error, 'msg', error)}). Mend it, or copy the file again."


def _cells(where: str, row: Any) -> Cells:
    if not isinstance(row, dict):
        raise text.fault(where, 'it is not a row. Give an object like {"step": 1, "loss": 0.5}.')
    if isinstance(row.get("data"), dict):  # As verl's file logger writes it.
        row = {**row.pop("data"), **row}
    return where, dict(_flatten(row, "", _MAX_DEPTH))


def _flatten(row: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        if isinstance(value, dict) and depth:
            yield from _flatten(value, f"{prefix}{name}/", depth - 1)
        else:
            yield prefix + name.strip(), value

"""Finding where a file's JSON starts, and reading it even if it was cut off."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlvitals_service.importers.input_file import InputFile, error_at, warn_cut_off

_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*("|$)|\[\s*$)')
_ROWS_START = re.compile(r'^\s*\[\s*|(?P<history>"log_history")\s*:\s*\[\s*')
_COMMA = re.compile(r"\s*,\s*")
_UNFINISHED_VALUE = re.compile(r"[^\]}\n]*\s*")


def first_line(file: InputFile) -> int | None:
    """The number of the line where JSON starts, if it does. A title may come before it."""
    return next((number for number, line in file.head() if _JSON_START.match(line)), None)


def is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.startswith(("#", "//"))


def read_document(file: InputFile, start: int) -> Any:
    """The file from line `start` on as one value, or None if it has a value on each line."""
    filled = (line for n, line in file.numbered_lines() if n >= start and line.strip())
    if next(filled, "").rstrip().endswith("}") and next(filled, None):
        return None
    lines = file.lines[start - 1 :]
    text = "".join(lines)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if lines[0].rstrip().endswith("}"):
            return None
        is_cut = isinstance(error, json.JSONDecodeError) and _UNFINISHED_VALUE.fullmatch(
            text, error.pos
        )
        if not (is_cut and (kept := _rows_before_cut(text))):
            where = file.at(start - 1 + getattr(error, "lineno", 1))
            raise error_at(where, _not_json(error)) from None
        warn_cut_off(file.at(len(file.lines)))
        return kept


def read_lines(file: InputFile, start: int) -> Iterator[tuple[str, Any]]:
    """Each value of JSON Lines, with its place in the file."""
    for number, line in file.numbered_lines():
        if number < start or is_blank_or_comment(line):
            continue
        try:
            yield file.at(number), json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.endswith("\n"):
                raise error_at(file.at(number), _not_json(error)) from None
            warn_cut_off(file.at(number))


def _rows_before_cut(text: str) -> Any:
    """The complete rows of a list, or of a `log_history`, that breaks off."""
    rows = []
    opening = separator = _ROWS_START.search(text)
    with suppress(ValueError):
        while separator:
            row, end = json.JSONDecoder().raw_decode(text, separator.end())
            rows.append(row)
            separator = _COMMA.match(text, end)
    return {"log_history": rows} if rows and opening and opening["history"] else rows


def _not_json(error: Exception) -> str:
    return f"it is not JSON ({getattr(error, 'msg', error)}). Mend it, or copy the file again."

"""Telling a file's format by its content, and reading it as pushes."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rlvitals_service.errors import RequestError, SetupError
from rlvitals_service.importers import (
    delimited,
    json_rows,
    names,
    tables,
    tensorboard,
    text,
    verl_log,
)
from rlvitals_service.importers.rows import Located, to_pushes
from rlvitals_service.intake import parse

_HEAD_LINES = 100
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*("|$)|\[\s*$)')
_PUSH = re.compile(r'\s*\{.*"records"\s*:\s*\[')


def read(path: Path) -> Iterator[Located]:
    """Checked pushes, each with its place in the file. Every failure is a `SetupError`."""
    empty = True
    try:
        for where, prepared in _read(path):
            empty = empty and not prepared.push.records
            yield where, prepared
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror or error}.") from None
    if empty:
        raise SetupError(f"{path} holds no values. Give a file with steps and numbers.")


def _read(path: Path) -> Iterator[Located]:
    if path.is_dir() or tensorboard.is_one(path):
        return to_pushes(tensorboard.rows(path), is_log=True)
    run = _run_name(path)
    head = list(islice((line for line in text.lines(path) if line[1].strip()), _HEAD_LINES))
    start, first = next((line for line in head if _JSON_START.match(line[1])), (0, ""))
    if _PUSH.match(first):
        return _pushes(path, start)
    if verl_log.is_one(path):
        return to_pushes(verl_log.rows(path, run), is_log=True, dialect=names.VERL)
    header = delimited.find_header([line for line in head if not start or line[0] < start])
    if header:
        table = list(delimited.read(path, *header))
        return to_pushes(tables.rows(table, run, header[1]), is_log=False)
    if start:
        return _json(path, start, run)
    raise SetupError(
        f"{path} is not a verl log, a trainer_state.json, TensorBoard events, JSON Lines, or a "
        "table with a header. In a table, name a column `step` or `global_step`."
    )


def _json(path: Path, start: int, run: str) -> Iterator[Located]:
    whole = json_rows.document(path, start)
    if isinstance(whole, dict) and "log_history" in whole:
        table = list(json_rows.of_list(path, whole["log_history"]))
        return to_pushes(tables.rows(table, run), is_log=True, dialect=names.TRL)
    entries = whole if isinstance(whole, list) else [whole]
    if any(isinstance(entry, dict) and isinstance(entry.get("records"), list) for entry in entries):
        return _listed_pushes(path, entries)
    cells = json_rows.of_lines(path, start) if whole is None else json_rows.of_list(path, whole)
    return to_pushes(tables.rows(list(cells), run), is_log=False)


def _pushes(path: Path, start: int) -> Iterator[Located]:
    name = str(path)
    for number, line in text.lines(path):
        if text.is_blank(line) or (number < start and "{" not in line):
            continue
        where = f"{name}, line {number}"
        try:
            yield where, parse.prepare(line.encode())
        except RequestError as error:
            if line.endswith("\n") or error.status != 400:
                raise text.fault(where, str(error)) from None
            text.report_cut(where)


def _listed_pushes(path: Path, entries: list[object]) -> Iterator[Located]:
    for number, entry in enumerate(entries, 1):
        where = f"{path}, entry {number}"
        try:
            yield where, parse.prepare(json.dumps(entry).encode())
        except (RequestError, RecursionError) as error:
            raise text.fault(where, str(error)) from None


def _run_name(path: Path) -> str:
    """The file's name. Every trainer_state.json has the same, so that takes its folder's."""
    stem = Path(path.name.removesuffix(".gz")).stem
    if stem != "trainer_state":
        return stem
    folders = (folder.name for folder in path.resolve().parents)
    return next(name for name in folders if not re.fullmatch(r"checkpoint-\d+", name)) or stem

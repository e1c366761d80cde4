"""verl's console log, whose steps read `step:7 - actor/entropy:0.4 - lr:np.float64(1e-06)`."""

import re
from collections.abc import Iterator

from rlvitals import dialects
from rlvitals_service.importers.input_file import (
    InputFile,
    error_at,
    warn_cut_off,
    warn_no_line_end,
)
from rlvitals_service.importers.rows import LoggedRow, LoggedRows, Value

_STEP = re.compile(r"(?<![\w/])step:(\d{1,18})(?= - |\s*$)", re.IGNORECASE)
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf)|true|false"
# Ray or a progress bar may go on writing after the line's last value.
_PAIR = re.compile(
    r"(?P<name>(?:[^:]|:(?![\d-]|np\.))+): ?"
    rf"(?:np\.\w+\((?P<wrapped>{_NUMBER})\)|(?P<bare>{_NUMBER}))"
    r"(?P<rest>[\s(\[].*)?",
    re.IGNORECASE,
)
_BOOLEANS = {"true": 1.0, "false": 0.0}


def matches(file: InputFile) -> bool:
    return any(
        (start := _STEP.search(line)) and _PAIR.match(line, start.end())
        for _, line in file.numbered_lines()
        if " - " in line
    )


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True, dialect=dialects.VERL)


def _rows(file: InputFile) -> Iterator[LoggedRow]:
    run = file.run_name
    # The names that every training step has had. A last line without all of them was cut off.
    expected: set[str] | None = None
    for number, line in file.numbered_lines():
        if not (start := _STEP.search(line)):
            continue
        where = file.at(number)
        pieces = line[start.end() :].rstrip().split(" - ")[1:]
        values, unreadable = _values(pieces)
        if not line.endswith("\n"):
            if unreadable is not None or not values or not values.keys() >= (expected or set()):
                warn_cut_off(where)
                return
            warn_no_line_end(where)
        if unreadable is not None:
            raise error_at(
                where, f"{unreadable[:60]!r} is not `name:number`. Mend or remove the line."
            )
        if training_names := {name for name in values if not name.startswith("val")}:
            expected = training_names if expected is None else expected & training_names
        yield LoggedRow(where, run, int(start[1]), values)


def _values(pieces: list[str]) -> tuple[dict[str, Value], str | None]:
    """A line's values, and its first piece that is not `name:number`, if it has one."""
    values: dict[str, Value] = {}
    for index, piece in enumerate(pieces, 1):
        pair = _PAIR.fullmatch(piece.strip())
        if not pair or (pair["rest"] and index < len(pieces)):
            return values, piece
        number = (pair["wrapped"] or pair["bare"]).lower()
        values[pair["name"]] = _BOOLEANS[number] if number in _BOOLEANS else float(number)
    values.pop("training/global_step", None)
    return values, None

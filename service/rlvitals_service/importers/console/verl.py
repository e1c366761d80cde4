"""verl's console log, whose steps read `step:7 - actor/entropy:0.4 - lr:np.float64(1e-06)`."""

import logging
import re
from collections.abc import Iterator

from rlvitals import dialects
from rlvitals_service.importers.input_file import (
    InputFile,
    error_at,
    warn_cut_off,
    warn_no_line_end,
)
from rlvitals_service.importers.numbers import NUMBER
from rlvitals_service.importers.rows import LoggedRow, LoggedRows, Value

_STEP = re.compile(r"(?<![\w/])step:(\d{1,18})(?= - |\s*$)", re.IGNORECASE)
_NUMBER = f"{NUMBER}|true|false"
# Ray or a progress bar may go on writing after the line's last value.
_PAIR = re.compile(
    r"(?P<name>(?:[^:]|:(?![\d-]|np\.))+): ?"
    rf"(?:np\.\w+\((?P<wrapped>{_NUMBER})\)|(?P<bare>{_NUMBER}))"
    r"(?P<rest>[\s(\[].*)?",
    re.IGNORECASE,
)
# What a scheduler or a shell writes when it ends a job, perhaps in the middle of a number.
_KILL_MESSAGE = re.compile(
    r"slurmstepd|srun: |error: \*\*\* |=>> PBS: |\*\*\* SIG[A-Z]+|Killed|Terminated|Traceback \("
)
_BOOLEANS = {"true": 1.0, "false": 0.0}

logger = logging.getLogger(__name__)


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
        if not (start := "step:" in line.lower() and _STEP.search(line)):
            continue
        where = file.at(number)
        if killed := _KILL_MESSAGE.search(line, start.end()):
            # The value that the message ran into may lack digits. Those before it are whole.
            values, _ = _values(line[start.end() : killed.start()].split(" - ")[1:-1])
            logger.warning("%s is cut off by a kill message. Its last value was left out.", where)
            if values:
                yield LoggedRow(where, run, int(start[1]), values)
            continue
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

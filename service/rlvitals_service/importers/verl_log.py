"""verl's console log, whose steps read `step:7 - actor/entropy:0.4 - lr:np.float64(1e-06)`."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlvitals_service.importers import text
from rlvitals_service.importers.rows import Row, Value

_START = re.compile(r"(?<![\w/])step:(\d{1,18})(?= - |\s*$)", re.IGNORECASE)
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf)|true|false"
# Ray or a progress bar may go on writing after the line's last value.
_PAIR = re.compile(
    r"(?P<name>(?:[^:]|:(?![\d-]|np\.))+): ?"
    rf"(?:np\.\w+\((?P<wrapped>{_NUMBER})\)|(?P<bare>{_NUMBER}))"
    r"(?P<rest>[\s(\[].*)?",
    re.IGNORECASE,
)
_TRUTHS = {"true": 1.0, "false": 0.0}


def is_one(path: Path) -> bool:
    return any(
        (start := _START.search(line)) and _PAIR.match(line, start.end())
        for _, line in text.lines(path)
        if " - " in line
    )


def rows(path: Path, run: str) -> Iterator[Row]:
    usual: set[str] | None = None  # The names that every training step has had.
    for number, line in text.lines(path):
        if not (start := _START.search(line)):
            continue
        where = text.at(path, number)
        pieces = line[start.end() :].rstrip().split(" - ")[1:]
        values, bad = _values(pieces)
        if not line.endswith("\n"):
            if bad is not None or not values or not values.keys() >= (usual or set()):
                text.report_cut(where)
                return
            text.report_unended(where)
        if bad is not None:
            raise text.fault(where, f"{bad[:60]!r} is not `name:number`. Mend or remove the line.")
        if trained := {name for name in values if not name.startswith("val")}:
            usual = trained if usual is None else usual & trained
        yield Row(where, run, int(start[1]), values)


def _values(pieces: list[str]) -> tuple[dict[str, Value], str | None]:
    """The values, and the first piece that is none."""
    values: dict[str, Value] = {}
    for index, piece in enumerate(pieces, 1):
        pair = _PAIR.fullmatch(piece.strip())
        if not pair or (pair["rest"] and index < len(pieces)):
            return values, piece
        number = (pair["wrapped"] or pair["bare"]).lower()
        values[pair["name"]] = _TRUTHS[number] if number in _TRUTHS else float(number)
    values.pop("training/global_step", None)
    return values, None

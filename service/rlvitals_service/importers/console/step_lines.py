"""A line for each step, as prime-rl and many scripts print it: `Step 7 | Loss 0.1 | LR: 1e-06`."""

import logging
import re
from collections.abc import Iterator

from rlvitals.dialects.dialect import snake_case
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.numbers import NUMBER
from rlvitals_service.importers.rows import LoggedRow, LoggedRows, Value

_STEP = re.compile(r"(?<![^\s\[\]])step[:=]? *(\d{1,18})(?: ?/ ?\d+)?\]? \| ", re.IGNORECASE)
# A number with a unit is left out, because `1.2k` and `3m 20s` are not 1.2 and 3.
_PAIR = re.compile(
    rf"(?P<name>[a-z][\w./@ -]{{0,80}}?)(?: ?[:=] *| +)(?P<number>{NUMBER})(?P<percent>%)?",
    re.IGNORECASE,
)
# After a quote or a tab, the line is a cell of a table. After the words, it counts something else.
_NOT_A_PREFIX = re.compile(r'["\t]|\bmicro[ -]$|\bepoch\b', re.IGNORECASE)
_EVALUATION = re.compile(r"\b(eval(uation)?|val(idation)?|test)\W*$", re.IGNORECASE)
_USUAL_NAME = re.compile("loss|reward|entropy")

logger = logging.getLogger(__name__)


def matches(file: InputFile) -> bool:
    return any(_USUAL_NAME.search(name) for row in _rows(file) for name in row.values)


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file, warn=True), is_log=True)


def _rows(file: InputFile, *, warn: bool = False) -> Iterator[LoggedRow]:
    run = file.run_name
    for number, line in file.numbered_lines():
        if "|" not in line or not (step := _STEP.search(line := line.replace("\u00a0", " "))):
            continue
        before, cells = line[: step.start()], line[step.end() :].split("|")
        if _NOT_A_PREFIX.search(before):
            continue
        if not line.endswith("\n"):
            cells.pop()
            if warn:
                logger.warning("%s has no line end. Its last value was left out.", file.at(number))
        if values := _values(cells, "eval/" if _EVALUATION.search(before) else ""):
            yield LoggedRow(file.at(number), run, int(step[1]), values)


def _values(cells: list[str], prefix: str) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for cell in cells:
        if pair := _PAIR.fullmatch(cell.strip()):
            name = snake_case(pair["name"].replace(". ", " ").rstrip("."))
            values[prefix + name] = float(pair["number"]) / (100 if pair["percent"] else 1)
    return values

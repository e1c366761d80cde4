"""Metrics in a box under their step, as Tinker and AReaL print them: `│ optim/entropy │ 0.5 │`."""

import logging
import re
from collections.abc import Iterator

from rlvitals_service.importers.input_file import InputFile, warn_cut_off
from rlvitals_service.importers.numbers import NUMBER
from rlvitals_service.importers.rows import LoggedRow, LoggedRows, Value

_TITLE = re.compile(r"(?:^|\) ) +Step (\d{1,18})\s*$|Train step (\d{1,18})/\d+ done")
_IS_NUMBER = re.compile(NUMBER, re.IGNORECASE).fullmatch
# Any other box, such as one in a model's response, is far from a title.
_MAX_LINES_TO_BOX = 4

logger = logging.getLogger(__name__)


def matches(file: InputFile) -> bool:
    return any(row.values for row in _boxes(file))


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True)


def _rows(file: InputFile) -> Iterator[LoggedRow]:
    has_warned = False
    for row in _boxes(file):
        shortened = [name for name in row.values if name.endswith("…")]
        if shortened and not has_warned:
            has_warned = True
            logger.warning(
                "%s: names that the terminal cut short, such as %r, were left out. "
                "Import metrics.jsonl to have them.",
                row.where,
                shortened[0],
            )
        for name in shortened:
            del row.values[name]
        if row.values:
            yield row


def _boxes(file: InputFile) -> Iterator[LoggedRow]:
    run = file.run_name
    step, title_line = None, 0
    values: dict[str, Value] | None = None
    for number, line in file.numbered_lines():
        if "tep " in line and (title := _TITLE.search(line)):
            if values:
                warn_cut_off(file.at(number - 1))
            step, title_line, values = int(title[1] or title[2]), number, None
        elif step is None:
            continue
        elif values is None:
            if "┏" in line or "╒" in line:
                values = {}
            elif number - title_line >= _MAX_LINES_TO_BOX:
                step = None
        elif "└" in line or "╘" in line:
            yield LoggedRow(file.at(number), run, step, values)
            step, values = None, None
        else:
            cells = [cell.strip() for cell in line.split("│")[1:-1]]
            pairs = zip(cells[::2], cells[1::2], strict=False)
            values.update({name: float(text) for name, text in pairs if name and _IS_NUMBER(text)})
    if values:
        warn_cut_off(file.at(number))

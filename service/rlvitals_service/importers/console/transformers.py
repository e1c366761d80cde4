"""What TRL and Unsloth print through Transformers: `{'loss': 0.1, 'reward': 0.5}`, with no step."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from rlvitals import dialects
from rlvitals_service.importers.console import dicts
from rlvitals_service.importers.console.progress import Position, ProgressBars
from rlvitals_service.importers.input_file import InputFile, error_at, warn_cut_off
from rlvitals_service.importers.rows import LoggedRow, LoggedRows

# PPO's dict starts with `eps`, and the summary at the end of training with `train_runtime`.
_DICT = re.compile(r"\{'(?:loss|eps|(?P<evaluation>eval_[^']*)|(?P<summary>train_runtime))': ")
# After a quote or a tab, a dict is a cell of a table. After `step 7: `, it is another trainer's.
_NOT_A_PREFIX = re.compile(r'["\t]|[a-z] \d+: $')

logger = logging.getLogger(__name__)


class _PrintedDict(NamedTuple):
    line_number: int
    text: str
    is_evaluation: bool
    position: Position | None


def matches(file: InputFile) -> bool:
    return any(_is_a_dict_without_step(line) for _, line in file.numbered_lines() if "{'" in line)


def _is_a_dict_without_step(line: str) -> bool:
    if not (start := _DICT.search(line)) or _NOT_A_PREFIX.search(line, 0, start.start()):
        return False
    entries = dicts.parse(line[start.start() :]) or {}
    has_step = any(name.partition("/")[0] in ("step", "global_step") for name in entries)
    return len(dicts.numbers(entries)) > 1 and not has_step


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True, dialect=dialects.TRL)


def _rows(file: InputFile) -> Iterator[LoggedRow]:
    run = file.run_name
    unplaced = next((d for d in _printed(file) if not d.position and not d.is_evaluation), None)
    if unplaced:
        _check_that_dicts_can_be_counted(file, file.at(unplaced.line_number))
    count = 0
    # The bar is drawn again after a dict, so each waits until the next has been found.
    for printed, following in pairwise(chain(_printed(file), [None])):
        assert printed is not None
        where, position = file.at(printed.line_number), printed.position
        count += not printed.is_evaluation
        if (entries := dicts.parse(printed.text)) is None:
            dicts.warn_broken(where)
        elif unplaced:
            yield LoggedRow(where, run, count, {**dicts.numbers(entries)})
        elif position is None:
            logger.warning("%s was left out, as no progress bar shows its step.", where)
        elif position.may_lag and following is None and position.step < position.total:
            warn_cut_off(where)
        else:
            yield LoggedRow(where, run, position.step, {**dicts.numbers(entries)})


def _check_that_dicts_can_be_counted(file: InputFile, where: str) -> None:
    cure = "Run the trainer with PYTHONUNBUFFERED=1 and `2>&1`, or use its TensorBoard folder."
    if _first_line_number(file) > 1:
        raise error_at(where, f"no progress bar shows its step. {cure}")
    logger.warning(
        "%s: no progress bar shows its step, so the logged lines were numbered 1, 2, 3 and so on. "
        "Those are the trainer's steps only if `logging_steps` is 1 and it never resumed. %s",
        where,
        cure,
    )


def _first_line_number(file: InputFile) -> int:
    """Above 1 if only the newest part of a growing file is being read."""
    return next((number for number, _ in file.numbered_lines()), 1)


def _printed(file: InputFile) -> Iterator[_PrintedDict]:
    bars = ProgressBars()
    first = _first_line_number(file)
    for (number, line), (_, following) in pairwise(chain(file.numbered_lines(), [(0, "")])):
        if not (start := "{'" in line and _DICT.search(line)):
            bars.see(line)
            continue
        if before := line[: start.start()]:
            bars.see(before)
        # A part of a file starts with a dict that was read before, together with its bar.
        if start["summary"] or number == first > 1:
            continue
        is_evaluation = bool(start["evaluation"])
        starts_batch = bool(_DICT.match(following))
        position = bars.position(is_evaluation=is_evaluation, starts_batch=starts_batch)
        yield _PrintedDict(number, line[start.start() :], is_evaluation, position)

"""What TRL and Unsloth print through Transformers: `{'loss': 0.1, 'reward': 0.5}`, with no step."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from rlvitals import dialects
from rlvitals_service.importers.console import dicts
from rlvitals_service.importers.console.progress import Position, ProgressBars
from rlvitals_service.importers.input_file import InputFile, warn_cut_off
from rlvitals_service.importers.rows import LoggedRow, LoggedRows

# PPO's dict starts with `eps`, and the summary at the end of training with `train_runtime`.
_DICT = re.compile(r"\{'(?:loss|eps|(?P<evaluation>eval_[^']*)|(?P<summary>train_runtime))': ")
# After a quote or a tab, a dict is a cell of a table. After `step 7: `, it is another trainer's.
_NOT_A_PREFIX = re.compile(r'["\t]|[a-z] \d+: $')
_CURE = "Run the trainer with PYTHONUNBUFFERED=1 and `2>&1`, or use its TensorBoard folder."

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
    # In a part of a file, the number of dicts that came before is unknown.
    is_counted = unplaced is not None and not file.is_part
    if unplaced and is_counted:
        _warn_of_counting(file.at(unplaced.line_number))
    count = 0
    # The bar is drawn again after a dict, so each waits until the next has been found.
    for printed, following in pairwise(chain(_printed(file), [None])):
        assert printed is not None
        where, position = file.at(printed.line_number), printed.position
        count += not printed.is_evaluation
        if (entries := dicts.parse(printed.text)) is None:
            dicts.warn_broken(where)
        elif is_counted:
            yield LoggedRow(where, run, count, {**dicts.numbers(entries)})
        elif position is None:
            logger.warning("%s was left out, as no progress bar shows its step. %s", where, _CURE)
        elif position.may_lag and following is None and position.step < position.total:
            warn_cut_off(where)
        else:
            yield LoggedRow(where, run, position.step, {**dicts.numbers(entries)})


def _warn_of_counting(where: str) -> None:
    logger.warning(
        "%s: no progress bar shows its step, so the logged lines were numbered 1, 2, 3 and so on. "
        "Those are the trainer's steps only if `logging_steps` is 1 and it never resumed. %s",
        where,
        _CURE,
    )


def _printed(file: InputFile) -> Iterator[_PrintedDict]:
    bars = ProgressBars()
    for (number, line), (_, following) in pairwise(chain(file.numbered_lines(), [(0, "")])):
        if not (start := "{'" in line and _DICT.search(line)):
            bars.see(line)
            continue
        if before := line[: start.start()]:
            bars.see(before)
        # A part of a file starts with a dict that was read before, together with its bar.
        if start["summary"] or (number == 1 and file.is_part):
            continue
        is_evaluation = bool(start["evaluation"])
        starts_batch = bool(_DICT.match(following))
        position = bars.position(is_evaluation=is_evaluation, starts_batch=starts_batch)
        yield _PrintedDict(number, line[start.start() :], is_evaluation, position)

"""Printed dicts that come with their step.

slime, miles, OpenRLHF and SkyRL put the step first, as in `rollout 7: {'rollout/raw_reward': 0.5}`.
ms-swift and ROLL put it in the dict, as in `{'loss': 0.1, 'global_step/max_steps': '7/100'}`.
"""

import re
from collections.abc import Iterator

from rlvitals_service.importers import swift
from rlvitals_service.importers.console import dicts
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.rows import LoggedRow, LoggedRows

_LABEL = re.compile(
    r"(?<![\w/])(?:[Ss]tep|rollout|perf|eval|passrate|multi_turn) (\d{1,18}): (?=\{'|$)"
)
_DICT_START = re.compile(r"""\{['"]""")
_OWN_STEP = re.compile(
    r"""(?:'(?:global_step/max_steps|global_step|step)'|"system/step"): """
    r"'?(\d{1,18})(?:\.0)?[/',}]"
)
_COUNTERS = {"train/step", "rollout/step", "eval/step", "system/step", "global_step", "step"}
_RAY_PREFIX = re.compile(r"^\([^()]*pid=[^()]*\) ")
_MAX_DICT_LINES = 5000


def matches(file: InputFile) -> bool:
    # A model's response may hold a numbered dict too, but hardly one with a metric's name.
    return any(
        "/" in name or "loss" in name
        for _, _, text in _printed(file)
        if text.rstrip().endswith(("}", "]"))
        for name in dicts.numbers(dicts.parse(text) or {})
    )


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True)


def _rows(file: InputFile) -> Iterator[LoggedRow]:
    run = file.run_name
    for number, step, text in _printed(file):
        if (entries := dicts.parse(text)) is None:
            dicts.warn_broken(file.at(number))
            continue
        values = dicts.numbers(swift.metrics(entries))
        if kept := {name: value for name, value in values.items() if name not in _COUNTERS}:
            yield LoggedRow(file.at(number), run, step, {**kept})


def _printed(file: InputFile) -> Iterator[tuple[int, int, str]]:
    """Each dict's last line number, its step and its text."""
    # SkyRL's dict starts on the line after its step, and has a line for each metric.
    step, parts = None, list[str]()
    for number, line in file.numbered_lines():
        if step is not None:
            part = _RAY_PREFIX.sub("", line).strip()
            if part.startswith("'" if parts else "{'") and len(parts) < _MAX_DICT_LINES:
                parts.append(part)
                if part.endswith("}"):
                    yield number, step, "".join(parts)
                    step, parts = None, []
                continue
            if parts:
                yield number - 1, step, "".join(parts)
            step, parts = None, []
        # In a row of JSON or of a table, a dict is only text.
        if ": " not in line or "\t" in line or line.lstrip().startswith(('{"', '"', "[{")):
            continue
        if ("{'" in line or line.endswith(": \n")) and (label := _LABEL.search(line)):
            if text := line[label.end() :].strip():
                yield number, int(label[1]), text
            else:
                step = int(label[1])
        elif (
            "step" in line
            and (start := _DICT_START.search(line))
            and (own := _OWN_STEP.search(line, start.start()))
        ):
            yield number, int(own[1]), line[start.start() :]
    if step is not None and parts:
        yield number, step, "".join(parts)

"""Filtering, searching and sorting the indexed runs."""

import difflib
import json
import math
import operator
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlvitals_service.overview.index import IndexedRun, IndexedRuns
from rlvitals_service.overview.latest import CONFIG_PREFIX, FIELDS, column_of
from rlvitals_service.overview.verdict import HEALTHS

RunTest = Callable[[IndexedRun], bool]

_CONDITION = re.compile(r"(.+?)(<=|>=|!=|=|<|>)(.+)", re.DOTALL)
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SPACED_OPERATOR = re.compile(r"\s*(<=|>=|!=|=|<|>)\s*")
_SILENCE_IS_NEWS_SECONDS = 86_400
_ABSENT = object()


class ConditionError(ValueError):
    """A condition can't be read."""


def needs_attention(run: IndexedRun) -> bool:
    """Whether it is in trouble that someone may still act on, and has not acknowledged."""
    if run.state == "finished" or run.imported or run.acknowledged:
        return False
    if run.health == "unknown":  # It may never have meant to close.
        return run.state == "silent" and time.time() - run.heard_at < _SILENCE_IS_NEWS_SECONDS
    return run.health != "healthy"


def _trouble_first(run: IndexedRun) -> tuple[int, int, float]:
    """Old trouble comes after the live runs, or a long history would bury them.

    Ties go by when they began. By when they were last heard, live runs would keep swapping places.
    """
    group = 0 if needs_attention(run) else 1 if run.state == "running" else 2
    return group, HEALTHS.index(run.health), -run.created_at


class RunQuery:
    """One request's reading of the runs.

    Attributes:
        notes: Sentences on the columns that no run has. That is no error, as one may yet report it.
    """

    def __init__(self, runs: IndexedRuns) -> None:
        self._runs = runs
        self.notes: list[str] = []

    def column(self, name: str) -> str:
        """A column's full name. A config key may leave out `config.` and its leading parts."""
        keys = self._runs.config_keys
        if name in FIELDS or name in self._runs.metrics:
            return name
        role, _, metric = name.partition(":")
        if (short := column_of(role, metric)) in self._runs.metrics:
            return short
        if (key := name.removeprefix(CONFIG_PREFIX)) in keys:
            return CONFIG_PREFIX + key
        found = sorted(CONFIG_PREFIX + each for each in keys if each.endswith(f".{key}"))
        if len(found) == 1:
            return found[0]
        known = [*FIELDS, *self._runs.metrics, *(CONFIG_PREFIX + each for each in keys)]
        close = found[:5] or difflib.get_close_matches(name, known)
        note = f"{name!r} has several meanings." if found else f"No run has {name!r}."
        note += f" Try {' or '.join(map(repr, close))}." if close else ""
        if note not in self.notes:
            self.notes.append(note)
        return name

    def select(self, search: str, where: Sequence[str], tags: Sequence[str]) -> list[IndexedRun]:
        """The runs that have every word and tag, and meet every condition."""
        tests = [self._word(word) for word in _SPACED_OPERATOR.sub(r"\1", search).split()]
        tests += map(self._condition, where)
        wanted = set(tags)
        found = [run for run in self._runs.by_name.values() if wanted.issubset(run.tags)]
        for test in tests:
            found = list(filter(test, found))
        return found

    def sort(self, runs: Iterable[IndexedRun], by: str | None) -> list[IndexedRun]:
        """By a column, or from the highest with a leading `-`. Runs without a value come last."""
        if by is None:
            return sorted(runs, key=lambda run: -run.heard_at)
        name, descending = by.removeprefix("-"), by.startswith("-")
        if name == "health":
            return sorted(runs, key=_trouble_first, reverse=descending)
        value_of = _reader(self.column(name))
        newest_first = sorted(runs, key=lambda run: -run.created_at)
        keyed = [(_sort_key(value_of(run)), run) for run in newest_first]
        ranked = [(key, run) for key, run in keyed if key is not None]
        ranked.sort(key=operator.itemgetter(0), reverse=descending)
        return [run for _, run in ranked] + [run for key, run in keyed if key is None]

    def _word(self, word: str) -> RunTest:
        """A word such as `lr=1e-6` may be a condition, or part of a run's name."""
        folded = word.casefold()

        def is_in(run: IndexedRun) -> bool:
            return folded in run.text or folded in (run.health, run.state)

        if not _CONDITION.fullmatch(word):
            return is_in
        noted = len(self.notes)
        meets = self._condition(word)
        if len(self.notes) == noted:
            return meets
        if any(map(is_in, self._runs.by_name.values())):
            del self.notes[noted:]
        return is_in

    def _condition(self, text: str) -> RunTest:
        if not (parts := _CONDITION.fullmatch(text)):
            raise ConditionError(f"{text!r} is no condition. Write reward>0.5 or config.seed=2.")
        name, sign, wanted = (part.strip() for part in parts.groups())
        value_of, bound = _reader(self.column(name)), _number(wanted)

        def meets(run: IndexedRun) -> bool:
            if (value := value_of(run)) is _ABSENT:
                return False
            number = _number(value)
            if sign in _COMPARISONS:
                if number is None or bound is None:
                    return False
                return bool(_COMPARISONS[sign](number, bound))
            if number is not None and bound is not None:
                return (number == bound) == (sign == "=")
            shown = value if isinstance(value, str) else json.dumps(value)
            return (shown.casefold() == wanted.casefold()) == (sign == "=")

        return meets


def _reader(column: str) -> Callable[[IndexedRun], Any]:
    if column in FIELDS:
        return operator.attrgetter(column)
    if column.startswith(CONFIG_PREFIX):
        key = column.removeprefix(CONFIG_PREFIX)
        return lambda run: run.config.get(key, _ABSENT)
    return lambda run: run.means.get(column, _ABSENT)


def _number(value: Any) -> float | None:
    """Text counts too, because YAML reads `1e-6` as text. A whole number keeps all its digits."""
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if type(value) is int else None


def _sort_key(value: Any) -> tuple[bool, Any] | None:
    """Numbers, and then text, in which `seed2` comes before `seed10`."""
    if (number := _number(value)) is not None:
        return False, number
    if value is None or value is _ABSENT or isinstance(value, float):
        return None
    return True, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value).casefold())

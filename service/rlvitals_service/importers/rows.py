"""From the rows that a reader found to pushes: names, roles, and resumes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from rlvitals import wire
from rlvitals_service.errors import SetupError
from rlvitals_service.importers import names
from rlvitals_service.importers.text import fault
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store.ingest import Prepared

Value = float | wire.Stat
"""A float is someone else's average, without its count."""
Located = tuple[str, Prepared]


@dataclass
class Row:
    """What was logged together. A row with a `role` already has the names that are used here."""

    where: str
    run: str
    step: int
    values: dict[str, Value]
    time: float | None = None
    role: str | None = None


@dataclass
class _Attempt:
    steps: dict[int, Row] = field(default_factory=dict)
    latest: dict[str, int] = field(default_factory=dict)
    """Each metric's last step. They are followed apart, as a file may list one after another."""

    def goes_back(self, row: Row) -> bool:
        return any(self.latest.get(name, -1) > row.step for name in row.values)

    def contradicted(self, row: Row) -> str | None:
        """A metric that already has another value at this step."""
        held = self.steps[row.step].values if row.step in self.steps else {}
        # As text, a NaN equals itself.
        return next(
            (n for n, v in row.values.items() if n in held and str(held[n]) != str(v)), None
        )

    def add(self, row: Row) -> None:
        self.steps.setdefault(row.step, row).values.update(row.values)
        self.latest.update(dict.fromkeys(row.values, row.step))


def to_pushes(
    rows: Iterable[Row], *, is_log: bool, dialect: names.Dialect | None = None
) -> Iterator[Located]:
    """A push for each step. A log is in the order of events, where a table may have been sorted."""
    runs: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        row.run = names.composed(row.run)
        runs[row.run].append(row)
    for found in runs.values():
        for role, placed in _by_role(found, dialect).items():
            ordered = placed if is_log else _in_order(placed, role)
            for number, attempt in enumerate(_attempts(ordered, is_log)):
                for step in sorted(attempt.steps):
                    yield _push(attempt.steps[step], role, number)


def _by_role(rows: list[Row], dialect: names.Dialect | None) -> dict[str, list[Row]]:
    used = {name for row in rows for name in row.values}
    dialect = dialect or names.recognise(used)
    places = {name: dialect.place(name) for name in used}
    roles: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        parts: defaultdict[str, dict[str, Value]] = defaultdict(dict)
        for name, value in row.values.items():
            role, metric = (
                (names.composed(row.role), names.composed(name)) if row.role else places[name]
            )
            if str(parts[role].setdefault(metric, value)) != str(value):
                raise fault(row.where, f"{name!r} and another name are both {metric!r}. Drop one.")
        # Transformers stamps its evaluations with the epoch, which makes no training step.
        if EVAL_ROLE in parts and set(parts.get(names.TRAINER_ROLE, ())) == {"trl/epoch"}:
            del parts[names.TRAINER_ROLE]
        for role, values in parts.items():
            roles[role].append(replace(row, values=values))
    return roles


def _in_order(rows: list[Row], role: str) -> list[Row]:
    """Undo a sort from last to first. Refuse one that could as well be a resume."""
    if sum(len(row.values) for row in rows) > len({(r.step, n) for r in rows for n in r.values}):
        return rows  # Only a resume repeats steps.
    if role == EVAL_ROLE or all(a.step >= b.step for a, b in pairwise(rows)):
        return sorted(rows, key=lambda row: row.step)
    seen = _Attempt()
    for row in rows:
        if seen.goes_back(row):
            raise fault(
                row.where,
                f"the step goes back to {row.step} but none is repeated, so this may be a resume "
                "or another order. Sort the rows by step, without any that a resume undid.",
            )
        seen.add(replace(row, values=dict(row.values)))
    return rows


def _attempts(rows: list[Row], is_log: bool) -> list[_Attempt]:
    attempts = [_Attempt()]
    # A log can redo its latest step after a crash, but not most of its steps.
    allowed = max(3, len({row.step for row in rows}) // 2) if is_log else 0
    redone = set()
    for row in rows:
        if attempts[-1].goes_back(row):
            attempts.append(_Attempt())
        elif name := attempts[-1].contradicted(row):
            redone.add(row.step)
            if len(redone) > allowed:
                raise fault(
                    row.where,
                    f"step {row.step} already has another value of {name!r}. Keep one for each "
                    "step, or tell a table's runs apart with a `run` column.",
                )
            attempts.append(_Attempt())
        attempts[-1].add(row)
    return attempts


def _push(row: Row, role: str, attempt: int) -> Located:
    for name in (row.run, role, *row.values):
        if problem := name_problem(name):
            raise fault(row.where, problem)
    if not 0 <= row.step <= wire.MAX_INTEGER:
        raise fault(row.where, f"the step is {row.step}. It must be from 0 to 2^53.")
    # An average says nothing of the spread or the extremes, so those are left out.
    averages = {n: wire.Stat(1, v) for n, v in row.values.items() if isinstance(v, float)}
    time = row.time if row.time is not None and 1e9 <= row.time <= 1e10 else None
    record = wire.Record(row.step, last=True, time=time, stats={**row.values, **averages})
    push = wire.Push(row.run, [record], role, attempt=attempt, unpooled=list(averages))
    try:
        return row.where, Prepared(push)
    except wire.PushError as error:
        raise SetupError(f"{row.where}: {error}") from None


def name_problem(name: str) -> str | None:
    if not 0 < len(name) <= wire.MAX_NAME_LENGTH:
        return f"the name {name[:40]!r} must have 1 to {wire.MAX_NAME_LENGTH} characters."
    if not name.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name):
        return f"the name {name[:40]!r} holds a NUL or half a surrogate pair. Remove it."
    return None

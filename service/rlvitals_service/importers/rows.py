"""From the rows that a reader found to pushes: names, roles, and resumes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from rlvitals import dialects, wire
from rlvitals.catalog import EVAL_ROLE, TRAINER_ROLE
from rlvitals_service.importers.input_file import error_at
from rlvitals_service.importers.name_map import NO_NAME_MAP, NameMap
from rlvitals_service.importers.spilling import SpillingList

Value = float | wire.Stat
"""A float is an average that the trainer took, and whose count is unknown."""
LocatedPush = tuple[str, wire.Push]
"""A push, after its place in the file as an error message would give it."""


@dataclass
class LoggedRow:
    """Values logged together. A row that has a `role` needs no translation of its names."""

    where: str
    run: str
    step: int
    values: dict[str, Value]
    time: float | None = None
    role: str | None = None


@dataclass
class LoggedRows:
    """What a reader found.

    Attributes:
        is_log: The rows are in the order in which they were logged. A table's may have been sorted.
        dialect: Whose names they are. By default the names themselves tell.
    """

    rows: Iterable[LoggedRow]
    is_log: bool
    dialect: dialects.Dialect | None = None


@dataclass
class _AttemptRows:
    """The rows of one launch of the job. A resume starts another."""

    rows: SpillingList[LoggedRow]
    """Those of every launch."""
    steps: dict[int, list[int]] = field(default_factory=dict)
    """Where in `rows` each step's values are."""
    latest: dict[str, int] = field(default_factory=dict)
    """Each metric's last step. A file may list all steps of one metric before the next metric."""

    def goes_back(self, row: LoggedRow) -> bool:
        return any(self.latest.get(name, -1) > row.step for name in row.values)

    def conflicting_metric(self, row: LoggedRow) -> str | None:
        """A metric that already has another value at this step, if the row does not go back."""
        if not any(self.latest.get(name) == row.step for name in row.values):
            return None
        logged = self.joined(row.step).values
        # As text, a NaN equals itself.
        return next(
            (n for n, v in row.values.items() if n in logged and str(logged[n]) != str(v)), None
        )

    def add(self, index: int, row: LoggedRow) -> None:
        self.steps.setdefault(row.step, []).append(index)
        self.latest.update(dict.fromkeys(row.values, row.step))

    def joined(self, step: int) -> LoggedRow:
        first, *others = (self.rows[index] for index in self.steps[step])
        for row in others:
            first.values.update(row.values)
        return first


def to_pushes(logged: LoggedRows, name_map: NameMap = NO_NAME_MAP) -> Iterator[LocatedPush]:
    """A push for each step of each role and attempt."""
    rows, is_log, dialect = logged.rows, logged.is_log, logged.dialect
    runs: defaultdict[str, SpillingList[LoggedRow]] = defaultdict(SpillingList)
    names: defaultdict[str, set[str]] = defaultdict(set)
    mappable: set[str] = set()
    for row in rows:
        row.run = dialects.normalise(row.run)
        runs[row.run].append(row)
        names[row.run].update(row.values)
        if not row.role:
            mappable.update(row.values)
    name_map.check_found(mappable)
    for run, used in names.items():
        roles = by_role(runs.pop(run), used, name_map.recognise(used, dialect))
        for role, role_rows in roles.items():
            ordered = role_rows if is_log else _in_order(role_rows, role)
            for number, attempt in enumerate(_attempts(ordered, is_log)):
                for step in sorted(attempt.steps):
                    yield to_push(attempt.joined(step), role, number)


def by_role(
    rows: Iterable[LoggedRow], used: Collection[str], dialect: dialects.Dialect
) -> dict[str, SpillingList[LoggedRow]]:
    """Translate the names that are `used`, and split each row among the roles they belong to."""
    translated = {name: dialect.translate(name) for name in used}
    copies = {name: copy for name in used if (copy := dialect.find_copy(name))}
    roles: defaultdict[str, SpillingList[LoggedRow]] = defaultdict(SpillingList)
    for row in rows:
        parts: defaultdict[str, dict[str, Value]] = defaultdict(dict)
        for name, value in row.values.items():
            role, metric = (
                (dialects.normalise(row.role), dialects.normalise(name))
                if row.role
                else translated[name]
            )
            if str(parts[role].setdefault(metric, value)) != str(value):
                raise error_at(
                    row.where, f"{name!r} and another name are both {metric!r}. Drop one."
                )
        for name, value in row.values.items():
            if name in copies and not row.role and isinstance(value, float):
                copy = copies[name]
                if (copied := copy.value_of(value)) is not None:
                    parts[copy.role][copy.metric] = copied
        # Transformers stamps its evaluations with the epoch, which makes no training step.
        if EVAL_ROLE in parts and set(parts.get(TRAINER_ROLE, ())) == {"trl/epoch"}:
            del parts[TRAINER_ROLE]
        for role, values in parts.items():
            roles[role].append(replace(row, values=values))
    return roles


def _in_order(rows: SpillingList[LoggedRow], role: str) -> SpillingList[LoggedRow]:
    """Undo a descending sort. Any other disorder could also be a resume, so it is refused."""
    if all(a.step <= b.step for a, b in pairwise(rows)):
        return rows
    if sum(len(row.values) for row in rows) > len({(r.step, n) for r in rows for n in r.values}):
        return rows  # Only a resume repeats steps.
    if role == EVAL_ROLE or all(a.step >= b.step for a, b in pairwise(rows)):
        order = sorted(range(len(rows)), key=lambda index: rows[index].step)
        return SpillingList(rows[index] for index in order)
    seen = _AttemptRows(rows)
    for index, row in enumerate(rows):
        if seen.goes_back(row):
            raise error_at(
                row.where,
                f"the step goes back to {row.step} but none is repeated, so this may be a resume "
                "or another order. Sort the rows by step, without any that a resume undid.",
            )
        seen.add(index, row)
    return rows


def _attempts(rows: SpillingList[LoggedRow], is_log: bool) -> list[_AttemptRows]:
    """Split the rows wherever the job resumed: a step goes back, or gets another value."""
    attempts = [_AttemptRows(rows)]
    # A log can redo its latest step after a crash, but not most of its steps.
    allowed = max(3, len({row.step for row in rows}) // 2) if is_log else 0
    redone = set()
    for index, row in enumerate(rows):
        if attempts[-1].goes_back(row):
            attempts.append(_AttemptRows(rows))
        elif name := attempts[-1].conflicting_metric(row):
            redone.add(row.step)
            if len(redone) > allowed:
                raise error_at(
                    row.where,
                    f"step {row.step} already has another value of {name!r}. Keep one for each "
                    "step, or tell a table's runs apart with a `run` column.",
                )
            attempts.append(_AttemptRows(rows))
        attempts[-1].add(index, row)
    for earlier, later in pairwise(attempts):
        _keep_what_was_not_redone(earlier, later)
    return attempts


def _keep_what_was_not_redone(earlier: _AttemptRows, later: _AttemptRows) -> None:
    """Copies to `later` the values that it would hide, although the resume did not undo them.

    An attempt supersedes every step from its first. But slime counts `rollout/*` by rollout and
    `train/*` by update, so with 4 updates to a rollout, a resume at 10 redoes updates from 40 on.
    """
    resumed_at = min(later.steps)
    reached = max(earlier.latest.get(name, -1) for name in later.joined(resumed_at).values)
    if reached < 0:
        return
    # One counter may be a step ahead just because the job was killed in the middle of that step.
    ahead = {name for name, step in earlier.latest.items() if step > reached + 1}
    if not ahead:
        return
    redone = (step for step in later.steps if not ahead.isdisjoint(later.joined(step).values))
    end = min(redone, default=wire.MAX_INTEGER)
    for step in (step for step in earlier.steps if resumed_at <= step < end):
        row = earlier.joined(step)
        if kept := {name: value for name, value in row.values.items() if name in ahead}:
            later.steps.setdefault(step, []).append(len(later.rows))
            later.rows.append(replace(row, values=kept))


def to_push(row: LoggedRow, role: str, attempt: int) -> LocatedPush:
    for name in (row.run, role, *row.values):
        if problem := name_problem(name):
            raise error_at(row.where, problem)
    if not 0 <= row.step <= wire.MAX_INTEGER:
        raise error_at(row.where, f"the step is {row.step}. It must be from 0 to 2^53.")
    # An average says nothing of the spread or the extremes, so those are left out.
    averages = {n: wire.Stat(1, v) for n, v in row.values.items() if isinstance(v, float)}
    # Anything but a Unix time in seconds is dropped.
    time = row.time if row.time is not None and 1e9 <= row.time <= 1e10 else None
    record = wire.Record(row.step, last=True, time=time, stats={**row.values, **averages})
    return row.where, wire.Push(row.run, [record], role, attempt=attempt, unpooled=list(averages))


def name_problem(name: str) -> str | None:
    """Why the name of a run, role or metric can't be stored, or None if it can."""
    if not 0 < len(name) <= wire.MAX_NAME_LENGTH:
        return f"the name {name[:40]!r} must have 1 to {wire.MAX_NAME_LENGTH} characters."
    if not name.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in name):
        return f"the name {name[:40]!r} holds a NUL or half a surrogate pair. Remove it."
    return None

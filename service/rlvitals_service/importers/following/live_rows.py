"""From rows to pushes as they come, by the rules that `rows` applies to a whole file."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import msgspec

from rlvitals import dialects
from rlvitals.errors import SetupError
from rlvitals_service.importers import rows
from rlvitals_service.importers.name_map import NameMap
from rlvitals_service.importers.rows import LocatedPush, LoggedRow, LoggedRows

logger = logging.getLogger(__name__)


class RoleProgress(msgspec.Struct):
    """Where a role has got to. It is stored by field name.

    Attributes:
        latest: Each metric's last step in this attempt, and its value there. As text, a NaN
            equals itself.
    """

    attempt: int = 0
    latest: dict[str, tuple[int, str]] = {}

    def take(self, row: LoggedRow, copies: set[str]) -> None:
        """Note a resume if the row is one, and leave in the row only the values that are new.

        Args:
            copies: Built-in names that repeat another of the row's values. They show no resume,
                because a name that appears later may become their source.
        """
        for name in row.values.keys() - copies or copies:
            last = self.latest.get(name)
            if last and last[0] >= row.step and last != (row.step, str(row.values[name])):
                self.attempt, self.latest = self.attempt + 1, {}
        row.values = {
            name: value
            for name, value in row.values.items()
            if name not in self.latest or self.latest[name][0] < row.step
        }
        self.latest.update({name: (row.step, str(value)) for name, value in row.values.items()})


class RunProgress(msgspec.Struct):
    """It is stored by field name. `names` are the trainer's own, which tell whose they are."""

    names: set[str] = set()
    roles: dict[str, RoleProgress] = {}


def to_pushes(
    logged: LoggedRows, progress: dict[str, RunProgress], name_map: NameMap
) -> Iterator[LocatedPush]:
    """A push for each row and role. It keeps `progress` up to date."""
    runs: defaultdict[str, list[LoggedRow]] = defaultdict(list)
    for row in logged.rows:
        row.run = dialects.normalise(row.run)
        runs[row.run].append(row)
    for name, run_rows in runs.items():
        run = progress.setdefault(name, RunProgress())
        run.names.update(*(row.values for row in run_rows))
        dialect = name_map.recognise(run.names, logged.dialect)
        translated = {dialect.translate(each)[1] for each in run.names}
        if not (logged.is_log or run.roles) and _is_descending(run_rows):
            run_rows.reverse()
        for role, row in _by_role(run_rows, dialect):
            state = run.roles.setdefault(role, RoleProgress())
            state.take(row, copies=set() if row.role else row.values.keys() - translated)
            try:
                if row.values:
                    yield rows.to_push(row, role, state.attempt)
            except SetupError as error:
                logger.warning("Left out: %s", error)


def _by_role(logged: list[LoggedRow], dialect: dialects.Dialect) -> list[tuple[str, LoggedRow]]:
    """A row whose names can't be translated costs only itself."""
    try:
        roles = rows.by_role(logged, {name for row in logged for name in row.values}, dialect)
    except SetupError as error:
        if len(logged) > 1:
            return [part for row in logged for part in _by_role([row], dialect)]
        logger.warning("Left out: %s", error)
        return []
    return [(role, row) for role, role_rows in roles.items() for row in role_rows]


def _is_descending(table: list[LoggedRow]) -> bool:
    return table[0].step > table[-1].step and all(a.step >= b.step for a, b in pairwise(table))

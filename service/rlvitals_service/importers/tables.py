"""What a table's columns mean, whether it came as CSV or as JSON rows."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rlvitals import catalog, wire
from rlvitals_service.importers.names import TRAINER_ROLE
from rlvitals_service.importers.numbers import AmbiguousError, Numbers, is_empty
from rlvitals_service.importers.rows import Row, Value
from rlvitals_service.importers.text import fault

Cells = tuple[str, dict[str, object]]
"""Where a row is, and its cells by column."""

# The trainer's own counter comes first: W&B's `Step` counts calls to its logger.
STEP_COLUMNS = (
    *("train/global_step", "training/global_step", "trainer/global_step", "global_step"),
    *("step", "steps", "_step", "iteration", "iter"),
)
_TIME_COLUMNS = ("_timestamp", "timestamp", "wall_time")
_RUN_COLUMNS = ("run", "run_name")
_NAME_COLUMNS = ("metric", "tag", "key", "name")
_EXPORT_COLUMNS = ("metric", "count", "sum")
_WANDB_RANGE = re.compile("__(min|max)$", re.IGNORECASE)
_WORDS = re.compile(r"[^\W_]+")
_NOT_METRICS = {*STEP_COLUMNS, *_TIME_COLUMNS, *_RUN_COLUMNS, "_runtime", ""}

logger = logging.getLogger(__name__)


def key(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def rows(table: Sequence[Cells], run: str, delimiter: str = ",") -> Iterator[Row]:
    if not table:
        return
    reader = _Table(table, run, delimiter)
    if all(name in reader.keys for name in _EXPORT_COLUMNS):
        yield from reader.exported()
    elif "value" in reader.keys and (name := reader.find(_NAME_COLUMNS)):
        yield from reader.long(name)
    else:
        yield from reader.wide()


class _Table:
    def __init__(self, table: Sequence[Cells], run: str, delimiter: str) -> None:
        self.table = table
        self.columns = list(dict.fromkeys(column for _, cells in table for column in cells))
        self.keys = {key(column): column for column in self.columns}
        self.numbers = Numbers((cell for _, cells in table for cell in cells.values()), delimiter)
        self.default_run = run
        self.run, self.time = self.find(_RUN_COLUMNS), self.find(_TIME_COLUMNS)
        self.step = self.find(STEP_COLUMNS)
        if not self.step:
            raise fault(table[0][0], "no column holds the step. Name one `step` or `global_step`.")

    def find(self, keys: Sequence[str]) -> str | None:
        return next((self.keys[name] for name in keys if name in self.keys), None)

    def wide(self) -> Iterator[Row]:
        """A column for each metric, or in W&B's charts for each `run - metric`."""
        metrics = self._metric_columns()
        for where, cells in self.table:
            runs: defaultdict[str | None, dict[str, Value]] = defaultdict(dict)
            for column, (run, name) in metrics.items():
                if (value := self._number(where, cells, column)) is not None:
                    runs[run][name] = value
            for run, values in runs.items():
                yield self._row(where, cells, values, run)

    def long(self, names: str) -> Iterator[Row]:
        """A row for each step and metric."""
        for where, cells in self.table:
            if (value := self._number(where, cells, self.keys["value"])) is not None:
                yield self._row(where, cells, {_text(cells.get(names)): value})

    def exported(self) -> Iterator[Row]:
        """Our own CSV, whose values have their counts."""
        metrics = [_unguard(cells.get(self.keys["metric"])) for _, cells in self.table]
        derived = {each.name for each in catalog.DERIVED if each.source in metrics}
        partial = []
        for (where, cells), metric in zip(self.table, metrics, strict=True):
            if metric not in derived:
                row = self._row(where, cells, {metric: self._statistic(where, cells)})
                row.run = _unguard(row.run)
                row.role = _unguard(cells.get(self.keys.get("role", "role"))) or TRAINER_ROLE
                if _text(cells.get(self.keys.get("state", "state"))).lower() in ("open", "partial"):
                    partial.append(where)
                yield row
        if partial:
            logger.warning(
                "%s: steps that lack some ranks will read as complete. A jsonl export keeps that.",
                partial[0],
            )

    def _statistic(self, where: str, cells: dict[str, object]) -> Value:
        total, variance, low, high, naive = (
            self._number(where, cells, self.keys.get(name))
            for name in ("sum", "variance", "min", "max", "mean_of_means")
        )
        count = self._whole(where, cells, self.keys["count"])
        spoilt = self.keys.get("nonfinite", "nonfinite")
        nonfinite = 0 if is_empty(cells.get(spoilt)) else self._whole(where, cells, spoilt)
        if count and total is None:
            raise fault(where, "`sum` is empty. Give it beside `count`.")
        if (count, nonfinite, low) == (1, 0, None) and total is not None:
            return total
        m2 = None if variance is None else variance * count
        batches = None if naive is None else 1
        return wire.Stat(count, total, None, m2, low, high, nonfinite, batches, naive)

    def _metric_columns(self) -> dict[str, tuple[str | None, str]]:
        """The run, if it names one, and the metric of each column that holds numbers."""
        columns = [column for column in self.columns if key(column) not in _NOT_METRICS]
        of_runs = any(map(_WANDB_RANGE.search, columns)) or all(" - " in c for c in columns)
        found, textual = {}, []
        for column in columns:
            run, _, name = column.rpartition(" - ") if of_runs else ("", "", column)
            if key(name) in _NOT_METRICS or _WANDB_RANGE.search(name):
                continue
            filled = [cells[column] for _, cells in self.table if not is_empty(cells.get(column))]
            if any(map(self._is_number, filled)):
                found[column] = (run.strip() or None, name.strip())
            elif filled:
                textual.append(column)
        if textual:
            logger.warning("Left out, as they hold no numbers: %s.", ", ".join(map(repr, textual)))
        self._check_for_a_rewritten_chart([c for c, (run, _) in found.items() if not run])
        return found

    def _check_for_a_rewritten_chart(self, columns: list[str]) -> None:
        """W&B follows each line of a chart with its minimum and maximum, which repeat it."""
        spelt = {tuple(_WORDS.findall(column.lower())): column for column in self.columns}
        for column in columns:
            words = _WORDS.findall(column.lower())
            ends = [spelt.get((*words, end)) for end in ("min", "max")]
            if all(end and all(c.get(end) == c.get(column) for _, c in self.table) for end in ends):
                logger.warning(
                    "%r looks like a column of a W&B chart, but does not read `run - metric`, so "
                    "all of it is taken as a metric's name. Import the file as W&B wrote it.",
                    column,
                )
                return

    def _is_number(self, cell: object) -> bool:
        try:
            return self.numbers.read(cell) is not None
        except AmbiguousError:
            return True

    def _row(
        self, where: str, cells: dict[str, object], values: dict[str, Value], run: str | None = None
    ) -> Row:
        step = self._whole(where, cells, self.step or "")
        if self.run and not run and not (run := _text(cells.get(self.run))):
            raise fault(where, f"{self.run!r} is empty. Name the run in every row.")
        try:
            time = self.numbers.read(cells.get(self.time)) if self.time else None
        except AmbiguousError:  # Far too small for a Unix time.
            time = None
        return Row(where, run or self.default_run, step, values, time)

    def _whole(self, where: str, cells: dict[str, object], column: str) -> int:
        value = self._number(where, cells, column)
        if value is None or not (0 <= value <= wire.MAX_INTEGER and value.is_integer()):
            found = "empty" if value is None else value
            raise fault(where, f"{column!r} is {found}. Give a whole number from 0 to 2^53.")
        return int(value)

    def _number(self, where: str, cells: dict[str, object], column: str | None) -> float | None:
        if column is None or is_empty(cell := cells.get(column)):
            return None
        try:
            value = self.numbers.read(cell)
        except AmbiguousError as error:
            raise fault(where, f"in {column!r}, {error}") from None
        if value is None:
            raise fault(where, f"{column!r} is {str(cell)[:40]!r}. Give a number, or nothing.")
        return value


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


def _unguard(cell: object) -> str:
    """Without the apostrophe that the export puts before what looks like a formula."""
    return _text(cell).removeprefix("'")

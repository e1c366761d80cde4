"""What a table's columns mean, whether it came as CSV or as JSON rows."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rlvitals import catalog, wire
from rlvitals.catalog import TRAINER_ROLE
from rlvitals_service.importers import swift
from rlvitals_service.importers.input_file import error_at
from rlvitals_service.importers.numbers import (
    AmbiguousNumberError,
    ColumnStyle,
    NumberReader,
    is_empty,
)
from rlvitals_service.importers.rows import LoggedRow, Value
from rlvitals_service.importers.spilling import SpillingList

LocatedCells = tuple[str, dict[str, object]]
"""Where a row is, and its cells by column."""

# The trainer's own counter comes first: W&B's `Step` counts calls to its logger.
STEP_COLUMNS = (
    *("train/global_step", "training/global_step", "trainer/global_step", "global_step"),
    *("step", "steps", "_step", "iteration", "iter", swift.STEP_COLUMN),
)
_TIME_COLUMNS = ("_timestamp", "timestamp", "wall_time")
_RUN_COLUMNS = ("run", "run_name")
_NAME_COLUMNS = ("metric", "tag", "key", "name")
_EXPORT_COLUMNS = ("metric", "count", "sum")
_EXPORT_FIGURES = ("sum", "variance", "min", "max", "mean_of_means")
_WANDB_RANGE = re.compile("__(min|max)$", re.IGNORECASE)
_WORDS = re.compile(r"[^\W_]+")
_NOT_METRICS = {*STEP_COLUMNS, *_TIME_COLUMNS, *_RUN_COLUMNS, "_runtime", ""}

logger = logging.getLogger(__name__)


def column_key(column: str) -> str:
    """`Global Step` as `global_step`, for comparing with the column names above."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def rows(table: Iterable[LocatedCells], run: str, delimiter: str = ",") -> Iterator[LoggedRow]:
    """Tell the layout from the columns. `run` names the rows that don't name their own."""
    if not (kept := SpillingList((where, swift.metrics(cells)) for where, cells in table)):
        return
    reader = _TableReader(kept, run, delimiter)
    if all(name in reader.keys for name in _EXPORT_COLUMNS):
        yield from reader.exported()
    elif "value" in reader.keys and (name := reader.find(_NAME_COLUMNS)):
        yield from reader.long(name)
    else:
        yield from reader.wide()


class _TableReader:
    def __init__(self, table: SpillingList[LocatedCells], run: str, delimiter: str) -> None:
        self.table = table
        styles: defaultdict[str, ColumnStyle] = defaultdict(ColumnStyle)
        for _, cells in table:
            for column, cell in cells.items():
                styles[column].see(cell)
        self.columns = list(styles)
        self.keys = {column_key(column): column for column in self.columns}
        self.delimiter = delimiter
        self.guessed_columns: set[str] = set()
        self.default_run = run
        self.run_column = self.find(_RUN_COLUMNS)
        self.time_column = self.find(_TIME_COLUMNS)
        self.step_column = self.find(STEP_COLUMNS)
        if not self.step_column:
            raise error_at(
                table[0][0], "no column holds the step. Name one `step` or `global_step`."
            )
        whole = {self.step_column, self.keys.get("count"), self.keys.get("nonfinite")}
        self.numbers = {
            column: NumberReader(styles[column], delimiter, is_whole=column in whole)
            for column in self.columns
        }

    def find(self, keys: Sequence[str]) -> str | None:
        """The column that has the first of these keys, as the file spells it."""
        return next((self.keys[name] for name in keys if name in self.keys), None)

    def wide(self) -> Iterator[LoggedRow]:
        """A column for each metric, or in W&B's charts for each `run - metric`."""
        metrics = self._metric_columns()
        for where, cells in self.table:
            runs: defaultdict[str | None, dict[str, Value]] = defaultdict(dict)
            for column, (run, name) in metrics.items():
                if (value := self._number(where, cells, column)) is not None:
                    runs[run][name] = value
            for run, values in runs.items():
                yield self._row(where, cells, values, run)

    def long(self, names: str) -> Iterator[LoggedRow]:
        """A row for each step and metric."""
        for where, cells in self._by_metric(names, [self.keys["value"]]):
            if (value := self._number(where, cells, self.keys["value"])) is not None:
                yield self._row(where, cells, {_text(cells.get(names)): value})

    def exported(self) -> Iterator[LoggedRow]:
        """Our own CSV, whose values have their counts."""
        metrics = {_unescape(cells.get(self.keys["metric"])) for _, cells in self.table}
        derived = {each.name for each in catalog.DERIVED if each.source in metrics}
        partial = []
        figures = [self.keys[name] for name in _EXPORT_FIGURES if name in self.keys]
        for where, cells in self._by_metric(self.keys["metric"], figures):
            if (metric := _unescape(cells.get(self.keys["metric"]))) not in derived:
                row = self._row(where, cells, {metric: self._statistic(where, cells)})
                row.run = _unescape(row.run)
                row.role = _unescape(cells.get(self.keys.get("role", "role"))) or TRAINER_ROLE
                if _text(cells.get(self.keys.get("state", "state"))).lower() in ("open", "partial"):
                    partial.append(where)
                yield row
        if partial:
            logger.warning(
                "%s: steps that lack some ranks will read as complete. A jsonl export keeps that.",
                partial[0],
            )

    def _by_metric(self, names: str, columns: list[str]) -> Iterator[LocatedCells]:
        """The rows, while `columns` are read as only the cells of that row's metric suggest."""
        groups: defaultdict[str, ColumnStyle] = defaultdict(ColumnStyle)
        for _, cells in self.table:
            style = groups[_text(cells.get(names))]
            for column in columns:
                style.see(cells.get(column))
        readers = {name: NumberReader(group, self.delimiter) for name, group in groups.items()}
        for where, cells in self.table:
            self.numbers.update(dict.fromkeys(columns, readers[_text(cells.get(names))]))
            yield where, cells

    def _statistic(self, where: str, cells: dict[str, object]) -> Value:
        total, variance, low, high, mean_of_means = (
            self._number(where, cells, self.keys.get(name)) for name in _EXPORT_FIGURES
        )
        count = self._whole_number(where, cells, self.keys["count"])
        nonfinite_column = self.keys.get("nonfinite", "nonfinite")
        nonfinite = (
            0
            if is_empty(cells.get(nonfinite_column))
            else self._whole_number(where, cells, nonfinite_column)
        )
        if count and total is None:
            raise error_at(where, "`sum` is empty. Give it beside `count`.")
        # This is how the export writes an average whose count was never known.
        if (count, nonfinite, low) == (1, 0, None) and total is not None:
            return total
        m2 = None if variance is None else variance * count
        batches = None if mean_of_means is None else 1
        return wire.Stat(count, total, None, m2, low, high, nonfinite, batches, mean_of_means)

    def _metric_columns(self) -> dict[str, tuple[str | None, str]]:
        """The run, if it names one, and the metric of each column that holds numbers."""
        columns = [column for column in self.columns if column_key(column) not in _NOT_METRICS]
        names_runs = any(map(_WANDB_RANGE.search, columns)) or all(" - " in c for c in columns)
        filled: set[str] = set()
        numeric: set[str] = set()
        for _, cells in self.table:
            for column in cells.keys() - numeric:
                if not is_empty(cells[column]):
                    filled.add(column)
                    if self._is_number(column, cells[column]):
                        numeric.add(column)
        found, textual = {}, []
        for column in columns:
            run, _, name = column.rpartition(" - ") if names_runs else ("", "", column)
            if column_key(name) in _NOT_METRICS or _WANDB_RANGE.search(name):
                continue
            if column in numeric:
                found[column] = (run.strip() or None, name.strip())
            elif column in filled:
                textual.append(column)
        if textual:
            logger.warning("Left out, as they hold no numbers: %s.", ", ".join(map(repr, textual)))
        self._check_for_a_rewritten_chart([c for c, (run, _) in found.items() if not run])
        return found

    def _check_for_a_rewritten_chart(self, columns: list[str]) -> None:
        """W&B follows each line of a chart with its minimum and maximum, which repeat it."""
        by_words = {tuple(_WORDS.findall(column.lower())): column for column in self.columns}
        for column in columns:
            words = _WORDS.findall(column.lower())
            ends = [by_words.get((*words, end)) for end in ("min", "max")]
            if all(end and all(c.get(end) == c.get(column) for _, c in self.table) for end in ends):
                logger.warning(
                    "%r looks like a column of a W&B chart, but does not read `run - metric`, so "
                    "all of it is taken as a metric's name. Import the file as W&B wrote it.",
                    column,
                )
                return

    def _is_number(self, column: str, cell: object) -> bool:
        try:
            return self.numbers[column].read(cell) is not None
        except AmbiguousNumberError:
            return True

    def _row(
        self, where: str, cells: dict[str, object], values: dict[str, Value], run: str | None = None
    ) -> LoggedRow:
        step = self._whole_number(where, cells, self.step_column or "")
        if self.run_column and not run and not (run := _text(cells.get(self.run_column))):
            raise error_at(where, f"{self.run_column!r} is empty. Name the run in every row.")
        column = self.time_column
        try:
            time = self.numbers[column].read(cells.get(column)) if column else None
        except AmbiguousNumberError:  # Far too small for a Unix time.
            time = None
        return LoggedRow(where, run or self.default_run, step, values, time)

    def _whole_number(self, where: str, cells: dict[str, object], column: str) -> int:
        value = self._number(where, cells, column)
        if value is None or not (0 <= value <= wire.MAX_INTEGER and value.is_integer()):
            found = "empty" if value is None else value
            raise error_at(where, f"{column!r} is {found}. Give a whole number from 0 to 2^53.")
        return int(value)

    def _number(self, where: str, cells: dict[str, object], column: str | None) -> float | None:
        if column is None or is_empty(cell := cells.get(column)):
            return None
        try:
            value = self.numbers[column].read(cell)
        except AmbiguousNumberError as error:
            raise error_at(where, f"in {column!r}, {error}") from None
        if self.numbers[column].is_guess(cell) and column not in self.guessed_columns:
            self.guessed_columns.add(column)
            logger.warning(
                "%s: in %r, %r was read as a decimal, as is usual between semicolons. If its comma "
                "separates thousands, save the file without such separators.",
                where,
                column,
                cell,
            )
        if value is None:
            raise error_at(where, f"{column!r} is {str(cell)[:40]!r}. Give a number, or nothing.")
        return value


def _text(cell: object) -> str:
    return "" if cell is None else str(cell).strip()


def _unescape(cell: object) -> str:
    """Without the apostrophe that the export puts before text that looks like a formula."""
    return _text(cell).removeprefix("'")

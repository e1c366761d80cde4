"""Turning column tables into the points of a series."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rlvitals import catalog
from rlvitals.summary import UNLABELLED
from rlvitals_service.steps import State
from rlvitals_service.store import columns, series, spacing
from rlvitals_service.store.columns import ROWS_AT_ONCE, Column, LongTable, Table
from rlvitals_service.store.database import Transaction

_STATE_NAMES = [state.name.lower() for state in State]


class Point(msgspec.Struct, gc=False):
    """One step. `state` is open, partial or complete. An undefined value is null.

    If smoothing was asked for, `smoothed` pools that many steps, up to and including `step`.
    """

    step: int
    state: str
    count: int
    sum: float | None
    mean: float | None
    variance: float | None
    min: float | None
    max: float | None
    nonfinite: int
    mean_of_means: float | None
    smoothed: float | msgspec.UnsetType | None = msgspec.UNSET


class PooledPoint(Point, gc=False, kw_only=True):
    """The steps from `first_step` to `step`, pooled. `state` is that of the least finished."""

    first_step: int
    lowest_mean: float | None
    highest_mean: float | None


class Series(msgspec.Struct):
    """A metric in total, or on one rank or slice.

    Attributes:
        latest: The last step that is no longer open, or else the last. It is always a single step.
        gaps: The first and last step of each stretch between points that went unreported.
    """

    labels: dict[str, str]
    points: list[Point]
    latest: Point
    gaps: list[tuple[int, int]]


@dataclass(frozen=True)
class LazySeries:
    """A series whose points are made on demand. That needs no transaction.

    Attributes:
        start: The table's first row that is shown. Those before it are only for smoothing.
        edges: The first step of each bucket. Without them, each step is a point.
    """

    labels: dict[str, str]
    table: LongTable
    start: int
    derived: catalog.Metric | None
    edges: Table | None
    smooth: int | None

    def outline(self) -> tuple[Series, Iterator[list[Point]]]:
        """The series without its points, and then those in batches."""
        steps = self.table.steps()[self.start :]
        starts = None
        if self.edges is not None:
            starts = np.unique(np.searchsorted(steps, self.edges))
            starts = starts[starts < len(steps)]
        outline = Series(self.labels, [], self._latest(), spacing.gaps(steps, starts))
        return outline, self._batches(starts)

    def whole(self) -> Series:
        found, batches = self.outline()
        found.points = [point for batch in batches for point in batch]
        return found

    def _latest(self) -> Point:
        rows = range(len(self.table) - 1, self.start - 1, -1)
        closed = (at for at in rows if self.table.rows(at, at + 1)[0, Column.STATE] != State.OPEN)
        row = next(closed, rows[0])
        return self._points(row, row + 1, None)[0]

    def _batches(self, starts: spacing.Rows | None) -> Iterator[list[Point]]:
        cuts = range(self.start, len(self.table), ROWS_AT_ONCE)
        if starts is None:
            yield from (self._points(at, at + ROWS_AT_ONCE, None) for at in cuts)
            return
        # A batch ends only between buckets.
        bounds = np.append(self.start + starts, len(self.table))
        for first, end in pairwise(sorted({*np.searchsorted(bounds, cuts).tolist(), len(starts)})):
            start, stop = int(bounds[first]), int(bounds[end])
            yield self._points(start, stop, bounds[first:end] - start)

    @np.errstate(all="ignore")
    def _points(self, start: int, stop: int, starts: spacing.Rows | None) -> list[Point]:
        """A point for each of these rows or, given `starts`, for each bucket that starts there."""
        lead_in = min(start, (self.smooth or 1) - 1)
        with_lead_in = self.table.rows(start - lead_in, stop)
        table = with_lead_in[lead_in:]
        if starts is None:
            points = list(map(Point, *_point_fields(table, self.derived)))
        else:
            points = _pooled_points(table, starts, self.derived)
        if self.smooth:
            _add_smoothed(points, with_lead_in, self.smooth)
        return points


def read(
    tx: Transaction, window: series.Window, metric: str, by: str | None, limit: int | None
) -> list[Series]:
    """Like `read_lazily`, for series that fit in memory."""
    return [each.whole() for each in read_lazily(tx, window, metric, by, limit)]


def read_lazily(
    tx: Transaction,
    window: series.Window,
    metric: str,
    by: str | None,
    limit: int | None,
    *,
    bucket: int | None = None,
    smooth: int | None = None,
) -> list[LazySeries]:
    """A metric's series. Undefined values are NaN.

    Args:
        limit: Pool neighbouring steps, into at most this many points.
        bucket: Pool the steps from each multiple of this to the next, in place of `limit`.
        smooth: Give each point the mean of this many steps, even those before the window.
    """
    first = max(0, window.first - (smooth or 1) + 1)
    derived, tables = _read_tables(tx, replace(window, first=first), metric, by)
    starts = {
        value: int((table.rows(0, window.first - first)[:, Column.STEP] < window.first).sum())
        for value, table in tables.items()
    }
    shown = [value for value, table in tables.items() if starts[value] < len(table)]
    if not shown:
        return []
    steps = (tables[value].steps()[starts[value] :] for value in shown)
    edges = None
    if bucket:
        edges = spacing.edges_for_width(spacing.all_steps(steps), bucket)
    elif limit:
        edges = spacing.edges_for_count(spacing.all_steps(steps), limit)
    # A derived metric is worked out after pooling, so an average of it is another quantity.
    smooth = None if derived else smooth
    found = []
    for value in sorted(shown, key=_natural_sort_key):
        labels = {by: value} if by and value != UNLABELLED else {}
        found.append(LazySeries(labels, tables[value], starts[value], derived, edges, smooth))
    return found


def _read_tables(
    tx: Transaction, window: series.Window, metric: str, by: str | None
) -> tuple[catalog.Metric | None, dict[str, LongTable]]:
    """The metric if it is to be derived from the tables, and a table for each value of `by`."""
    derived = next((each for each in catalog.DERIVED if each.name == metric), None)
    # A derived metric comes from its source's mean and variance. If the source has no variance,
    # as in an imported log, read whatever was stored under the metric's own name.
    tables = series.read_long(tx, window, derived.source or "", by) if derived else {}
    stretches = (rows for table in tables.values() for rows in table.stretches())
    if all(np.isnan(rows[:, Column.M2]).all() for rows in stretches):
        return None, series.read_long(tx, window, metric, by)
    return derived, tables


def _pooled_points(
    table: Table, starts: spacing.Rows, derived: catalog.Metric | None
) -> list[Point]:
    means = _means(table, derived)
    return [
        PooledPoint(*fields, first_step=first, lowest_mean=low, highest_mean=high)
        for *fields, first, low, high in zip(
            *_point_fields(columns.pool_rows(table, starts), derived),
            _integers(table[starts, Column.STEP]),
            np.fmin.reduceat(means, starts).tolist(),
            np.fmax.reduceat(means, starts).tolist(),
            strict=True,
        )
    ]


@np.errstate(all="ignore")
def _add_smoothed(points: list[Point], table: Table, width: int) -> None:
    """Pool the `width` steps up to each point's, weighted by count. An undefined mean stays so."""
    steps, count, total = (table[:, each] for each in (Column.STEP, Column.COUNT, Column.SUM))
    is_defined = np.isfinite(total / count)
    ends = np.array([point.step for point in points], dtype=np.float64)
    bounds = np.searchsorted(steps, np.column_stack([ends - width, ends]).ravel(), side="right")
    # Each window is added up on its own. With a running sum, one spike would drown all later steps.
    # The appended zero lets a window end after the last row.
    totals, counts = (
        np.add.reduceat(np.append(np.where(is_defined, values, 0.0), 0.0), bounds)[::2]
        for values in (total, count)
    )
    for point, value in zip(points, (totals / counts).tolist(), strict=True):
        point.smoothed = value if math.isfinite(point.mean or 0.0) else math.nan


def _means(table: Table, derived: catalog.Metric | None) -> Table:
    count = table[:, Column.COUNT]
    mean: Table = table[:, Column.SUM] / count
    if derived and derived.derive:
        mean = derived.derive(mean, table[:, Column.M2] / count)
    return mean


def _point_fields(table: Table, derived: catalog.Metric | None) -> list[list[Any]]:
    """A list of values for each field of `Point`, in order."""
    step, state, count, total, m2, low, high, nonfinite, batches, mean_sum = table.T
    mean = _means(table, derived)
    spread = [m2 / count, low, high]
    mean_of_means = np.where(np.isnan(mean_sum), mean, mean_sum / batches)
    if derived:  # It is one number for the step, so it has no variance, min or max.
        total, mean_of_means = mean * count, mean
        spread = [np.full(len(table), np.nan)] * 3
    return [
        _integers(step),
        [_STATE_NAMES[number] for number in _integers(state)],
        _integers(count),
        *(values.tolist() for values in (total, mean, *spread)),
        _integers(nonfinite),
        mean_of_means.tolist(),
    ]


def _integers(values: NDArray[np.float64]) -> list[int]:
    return list(map(int, values.tolist()))


def _natural_sort_key(value: str) -> list[str | int]:
    """Sort 2 before 10."""
    pieces = re.split(r"([0-9]+)", value)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

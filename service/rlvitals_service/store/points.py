"""Turning column tables into the points of a series."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rlvitals import catalog
from rlvitals.summary import UNLABELLED
from rlvitals_service.steps import State
from rlvitals_service.store import columns, series
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction

_STATE_NAMES = [state.name.lower() for state in State]


class Point(msgspec.Struct, gc=False):
    """One step. `state` is open, partial or complete. An undefined value is null."""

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


class PooledPoint(Point, gc=False):
    """The steps from `first_step` to `step`, pooled. `state` is that of the least finished."""

    first_step: int
    lowest_mean: float | None
    highest_mean: float | None


class Series(msgspec.Struct):
    labels: dict[str, str]
    points: list[Point]


def read(
    tx: Transaction, window: series.Window, metric: str, by: str | None, limit: int | None
) -> list[Series]:
    """A metric's series, each of at most `limit` points. Undefined values are NaN."""
    derived = next((each for each in catalog.DERIVED if each.name == metric), None)
    # A derived metric comes from its source's mean and variance. If the source has no variance,
    # as in an imported log, read whatever was stored under the metric's own name.
    tables = series.read(tx, window, derived.source or "", by) if derived else {}
    if all(np.isnan(table[:, Column.M2]).all() for table in tables.values()):
        derived, tables = None, series.read(tx, window, metric, by)
    edges = _bucket_edges(tables.values(), limit) if limit and tables else None
    return [
        Series({by: value} if by and value != UNLABELLED else {}, _points(table, derived, edges))
        for value, table in sorted(tables.items(), key=lambda item: _natural_sort_key(item[0]))
    ]


def _bucket_edges(tables: Iterable[Table], limit: int) -> Table:
    """The first step of each bucket, shared by all the series so that they line up."""
    by_series = [table[:, Column.STEP] for table in tables]
    steps = by_series[0] if len(by_series) == 1 else np.unique(np.concatenate(by_series))
    limit = min(limit, len(steps))
    return steps[np.arange(limit) * len(steps) // limit]


@np.errstate(all="ignore")
def _points(table: Table, derived: catalog.Metric | None, edges: Table | None) -> list[Point]:
    """A point for each step or, given `edges`, for each bucket that has any steps."""
    if edges is None:
        return list(map(Point, *_point_fields(table, derived)))
    steps = table[:, Column.STEP]
    starts = np.unique(np.searchsorted(steps, edges))
    starts = starts[starts < len(table)]
    means = _means(table, derived)
    return list(
        map(
            PooledPoint,
            *_point_fields(columns.pool_rows(table, starts), derived),
            _integers(steps[starts]),
            np.fmin.reduceat(means, starts).tolist(),
            np.fmax.reduceat(means, starts).tolist(),
        )
    )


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

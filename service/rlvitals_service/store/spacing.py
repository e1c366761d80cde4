"""How a series' steps are spaced: where some are missing, and which are pooled into one point."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.float64]
"""Step numbers, in rising order."""
Rows = NDArray[np.intp]

_NEIGHBOURS = 5


def rows_after_gaps(steps: Steps) -> Rows:
    """The rows that follow a stretch in which the metric was due, and was not reported.

    Nothing declares how often a metric is due, so an interval is a gap if it is at least twice the
    median of the intervals before it, and of those after it. An evaluation every 50 steps then has
    no gaps, and neither has a run that changes how often it logs.
    """
    has_every_step = steps[-1] - steps[0] == len(steps) - 1
    if has_every_step or len(steps) < 3:
        return np.empty(0, np.intp)
    intervals = np.diff(steps)
    candidates = np.flatnonzero(intervals >= 2 * intervals.min())
    padded = np.pad(intervals, _NEIGHBOURS, constant_values=np.inf)
    usual = np.zeros(len(candidates))
    for offsets in (np.arange(_NEIGHBOURS), np.arange(_NEIGHBOURS) + _NEIGHBOURS + 1):
        side = np.sort(padded[candidates[:, None] + offsets], axis=1)
        known = np.isfinite(side).sum(axis=1)
        median = side[np.arange(len(side)), (known - 1) // 2]
        usual = np.maximum(usual, np.where(known > 0, median, 0))
    return candidates[intervals[candidates] >= 2 * usual] + 1


def all_steps(of_each_series: Iterable[Steps]) -> Steps:
    """Buckets are cut from the steps of all the series together, so that the series line up."""
    return reduce(lambda a, b: a if np.array_equal(a, b) else np.union1d(a, b), of_each_series)


def edges_for_count(steps: Steps, limit: int) -> Steps:
    """The first step of each of at most `limit` buckets, which hold about as many steps each.

    A bucket also starts after each of the widest gaps, so that no point is drawn inside one.
    """
    if len(steps) <= limit:
        return steps
    rows = rows_after_gaps(steps)
    widths = steps[rows] - steps[rows - 1]
    widest = np.argsort(-widths)[: limit // 4]
    rows = rows[widest[widths[widest] > len(steps) / limit]]
    evenly = limit - len(rows)
    return steps[np.union1d(np.arange(evenly) * len(steps) // evenly, rows)]


def edges_for_width(steps: Steps, width: int) -> Steps:
    """Buckets that start at multiples of `width`, and so are the same for every run."""
    return np.unique(steps // width * width)


def gaps(steps: Steps, starts: Rows | None) -> list[tuple[int, int]]:
    """The first and last step of each gap between the points that start at these rows.

    Where points pool several steps, a gap that is narrower than a point is left out.
    """
    rows = rows_after_gaps(steps)
    if starts is not None and len(rows):
        spans = np.maximum.reduceat(steps, starts) - steps[starts]
        rows = np.intersect1d(rows, starts)
        rows = rows[steps[rows] - steps[rows - 1] > np.median(spans) + 1]
    return [(int(steps[row - 1]) + 1, int(steps[row]) - 1) for row in rows]

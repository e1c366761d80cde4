"""A series as a float64 table with a row per step, and exact pooling of neighbouring rows."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from rlvitals.summary import Summary

Table = NDArray[np.float64]
"""[steps, len(Column)]"""
Cells = tuple[float | None, ...]
"""One row of a table."""


class Column(IntEnum):
    """A step, its state, and the fields of its `Summary`, with NaN for those that it left out.

    The order is part of the database format.
    """

    STEP = 0
    STATE = 1
    COUNT = 2
    SUM = 3
    M2 = 4
    MIN = 5
    MAX = 6
    NONFINITE = 7
    BATCHES = 8
    MEAN_SUM = 9


def cells(step: int, state: int, summary: Summary) -> Cells:
    moments = (summary.count, summary.sum, summary.m2, summary.min, summary.max)
    return (step, state, *moments, summary.nonfinite, summary.batches, summary.mean_sum)


def table(rows: Iterable[Cells]) -> Table:
    return np.array(list(rows), dtype=np.float64).reshape(-1, len(Column))


@np.errstate(all="ignore")
def pool_rows(rows: Table, starts: NDArray[np.intp]) -> Table:
    """Pool the rows from each start to the next, as `summary.merge` would.

    A pooled row has its last step and its least finished state. Its M2, the sum of squared
    deviations, adds count * (mean - pooled mean)^2 to each row's own (Chan et al., 1979).
    """
    step, state, count, total, m2, low, high, nonfinite, batches, mean_sum = rows.T
    has_values = count > 0
    mean = total / count

    def add(values: Table) -> Table:
        return np.add.reduceat(np.where(has_values, values, 0.0), starts)

    pooled_count, pooled_total = add(count), add(total)
    sizes = np.diff(starts, append=len(rows))
    deviation = mean - np.repeat(pooled_total / pooled_count, sizes)
    return np.column_stack(
        [
            np.maximum.reduceat(step, starts),
            np.minimum.reduceat(state, starts),
            pooled_count,
            pooled_total,
            add(m2 + count * deviation * deviation),
            np.minimum.reduceat(np.where(has_values, low, np.inf), starts),
            np.maximum.reduceat(np.where(has_values, high, -np.inf), starts),
            np.add.reduceat(nonfinite, starts),
            add(batches),
            add(np.where(np.isnan(mean_sum), mean * batches, mean_sum)),
        ]
    )

"""A series as a float64 table with a row per step, and exact pooling of neighbouring rows."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from math import nan

import numpy as np
from numpy.typing import NDArray

from rlvitals.summary import Summary
from rlvitals_service.spill import SpillBuffers

Table = NDArray[np.float64]
"""[steps, len(Column)]"""
ROWS_AT_ONCE = 8192
"""How much of a `LongTable` is worked on at a time."""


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


_ROW = struct.Struct(f"{len(Column)}d")


def row(step: int, state: int, summary: Summary) -> bytes:
    """One row, as it lies in a table's memory."""
    return _ROW.pack(
        step,
        state,
        summary.count,
        summary.sum,
        nan if summary.m2 is None else summary.m2,
        nan if summary.min is None else summary.min,
        nan if summary.max is None else summary.max,
        summary.nonfinite,
        summary.batches,
        nan if summary.mean_sum is None else summary.mean_sum,
    )


def table(rows: Iterable[bytes]) -> Table:
    return _as_table(bytearray().join(rows))


def _as_table(data: bytearray) -> Table:
    return np.frombuffer(data, np.float64).reshape(-1, len(Column))


@dataclass(frozen=True)
class LongTable:
    """A table that may lie in a temporary file, and so is read a stretch at a time."""

    buffers: SpillBuffers[str]
    key: str

    def __len__(self) -> int:
        return self.buffers.size(self.key) // _ROW.size

    def rows(self, start: int, stop: int) -> Table:
        return _as_table(self.buffers.read(self.key, start * _ROW.size, stop * _ROW.size))

    def stretches(self) -> Iterator[Table]:
        return (self.rows(at, at + ROWS_AT_ONCE) for at in range(0, len(self), ROWS_AT_ONCE))

    def steps(self) -> NDArray[np.float64]:
        # Without the copy, each column would keep its whole stretch in memory.
        return np.concatenate([each[:, Column.STEP].copy() for each in self.stretches()])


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

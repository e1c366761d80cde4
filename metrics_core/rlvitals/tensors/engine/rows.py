"""The host's arithmetic: one metric's summary for each row, as float64 arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlvitals.summary import Summary

Array = NDArray[np.float64]
Indices = NDArray[np.intp]


class RowSummaries(NamedTuple):
    """The fields of `Summary`, with an entry per row.

    `n` is the count, `total` the sum, and `low` and `high` the extremes: ∞ and -∞ in an empty row.
    """

    n: Array
    total: Array
    m2: Array
    low: Array
    high: Array
    nonfinite: Array

    def negated(self) -> RowSummaries:
        return self._replace(total=0.0 - self.total, low=0.0 - self.high, high=0.0 - self.low)

    def merged(self, starts: Indices) -> RowSummaries:
        """Pool each run of rows that begins at one of `starts`, which must strictly increase.

        The arrays may also be `[metrics, rows]`.
        """
        n, total = np.add.reduceat(self.n, starts, -1), np.add.reduceat(self.total, starts, -1)
        lengths = np.concatenate((starts[1:], self.n.shape[-1:])) - starts
        means = (total / np.maximum(n, 1)).repeat(lengths, -1)
        return RowSummaries(
            n,
            total,
            np.add.reduceat(self.m2 + _m2_between(self.n, self.total, means), starts, -1),
            np.minimum.reduceat(self.low, starts, -1),
            np.maximum.reduceat(self.high, starts, -1),
            np.add.reduceat(self.nonfinite, starts, -1),
        )


class SequenceTable(NamedTuple):
    """A kernel's outputs on the host, with the sequences of one micro-batch after another.

    Attributes:
        values: The summaries of each of the kernel's values.
        counts: The count of each of its flags, and of `mask`.
        extras: Other arrays that were copied along with them, flattened and joined likewise.
        batches: The number of each sequence's micro-batch.
    """

    values: dict[str, RowSummaries]
    counts: dict[str, Array]
    extras: dict[str, Array]
    batches: Indices

    def fraction(self, hits: Array, of: Array | None = None) -> RowSummaries:
        """`hits` out of the `valid` tokens, or out of `of`. The rest count as non-finite."""
        n = self.counts["valid"] if of is None else of
        return fraction(hits, n, self.counts["mask"] - n)


class Partition(NamedTuple):
    """Rows divided by the values of a label. Row `i` has the value `values[codes[i]]`."""

    codes: Indices
    values: Sequence[str]


class MetricTable:
    """Metrics that have the same rows, stacked so that each NumPy call pools all of them.

    Args:
        batches: The number of each row's micro-batch, ascending.
    """

    def __init__(self, metrics: Mapping[str, RowSummaries], batches: Indices) -> None:
        self._names, self._batches = list(metrics), batches
        self._fields = np.array(list(zip(*metrics.values(), strict=True)))

    def totals(self) -> dict[str, Summary]:
        if not len(self._batches):
            return dict.fromkeys(self._names, Summary())
        pooled = _pool(self._fields, np.zeros(1, np.intp), run_starts(self._batches))
        return {name: total for name, (total,) in zip(self._names, pooled, strict=True)}

    def slices(
        self, partition: Partition, only: Collection[str] | None = None
    ) -> dict[str, dict[str, Summary]]:
        """For each metric, or `only` some, its summary under each value that has observations."""
        chosen = {name: i for i, name in enumerate(self._names) if only is None or name in only}
        if not chosen or not len(self._batches):
            return {}
        fields = self._fields if only is None else self._fields[:, list(chosen.values())]
        order = partition.codes.argsort(kind="stable")  # A value's micro-batches stay in order.
        codes = partition.codes[order]
        starts = run_starts(codes)
        batch_starts = run_starts(codes * (self._batches[-1] + 1) + self._batches[order])
        pooled = _pool(fields.take(order, -1), starts, batch_starts)
        values = [partition.values[code] for code in codes[starts].tolist()]
        return {
            name: {v: s for v, s in zip(values, summaries, strict=True) if s.count or s.nonfinite}
            for name, summaries in zip(chosen, pooled, strict=True)
        }


def run_starts(keys: Indices) -> Indices:
    """Where each run of equal keys begins."""
    is_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_start[1:])
    return is_start.nonzero()[0]


def _pool(fields: Array, starts: Indices, batch_starts: Indices) -> list[list[Summary]]:
    """For each metric, the summary of each run of rows.

    Args:
        fields: `[fields, metrics, rows]`, in the order of `RowSummaries`.
        starts: Where each run begins.
        batch_starts: Those places, and wherever the next micro-batch begins inside a run.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # Huge values have no variance.
        runs = RowSummaries(*fields).merged(starts)
        columns = [*runs]
        if len(batch_starts) > len(starts):
            n, total = np.add.reduceat(fields[:2], batch_starts, -1)
            per_batch = np.minimum(n, 1), total / np.maximum(n, 1)
            columns += list(np.add.reduceat(per_batch, batch_starts.searchsorted(starts), -1))
    return [list(map(_summary, *metric)) for metric in np.array(columns).swapaxes(0, 1).tolist()]


def _summary(
    n: float,
    total: float,
    m2: float,
    low: float,
    high: float,
    nonfinite: float,
    batches: float = 1,
    mean_sum: float | None = None,
) -> Summary:
    if not n:
        return Summary(nonfinite=int(nonfinite))
    if low >= high:
        m2 = 0.0
    if batches == 1:
        return Summary(int(n), total, m2, low, high, int(nonfinite))
    return Summary(int(n), total, m2, low, high, int(nonfinite), int(batches), mean_sum)


def _m2_between(n: Array, total: Array, mean: Array) -> Array:
    """What a row adds to a pool's m2 by lying off its mean: Chan's formula."""
    gap = total / np.maximum(n, 1) - mean
    return n * gap * gap


def fraction(hits: Array, n: Array, nonfinite: Array | None = None) -> RowSummaries:
    """Rows of `n` observations, of which `hits` are 1 and the rest are 0."""
    return RowSummaries(
        n,
        hits,
        hits * (n - hits) / np.maximum(n, 1),
        np.where(n > 0, hits == n, np.inf),
        np.where(n > 0, hits > 0, -np.inf),
        np.zeros_like(n) if nonfinite is None else nonfinite,
    )


def singles(values: Array, counted: NDArray[np.bool_] | bool = True) -> RowSummaries:
    """Rows of one observation each, or of none where `counted` is false."""
    finite = np.isfinite(values)
    good = finite & counted
    return RowSummaries(
        good.astype(np.float64),
        np.where(good, values, 0.0),
        np.zeros_like(values),
        np.where(good, values, np.inf),
        np.where(good, values, -np.inf),
        (~finite & counted).astype(np.float64),
    )

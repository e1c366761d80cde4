"""The host's arithmetic: one metric's summary for each row, as float64 arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlvitals.summary import Summary

Array = NDArray[np.float64]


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

    def merged(self, starts: NDArray[Any]) -> RowSummaries:
        """Pool each run of rows that begins at one of `starts`, which must strictly increase."""
        n, total = np.add.reduceat(self.n, starts), np.add.reduceat(self.total, starts)
        means = np.repeat(total / np.maximum(n, 1), np.diff(starts, append=len(self.n)))
        return RowSummaries(
            n,
            total,
            np.add.reduceat(self.m2 + _m2_between(self.n, self.total, means), starts),
            np.minimum.reduceat(self.low, starts),
            np.maximum.reduceat(self.high, starts),
            np.add.reduceat(self.nonfinite, starts),
        )


class SequenceTable(NamedTuple):
    """A kernel's outputs on the host. Each array has an entry per sequence.

    Attributes:
        values: The summaries of each of the kernel's values.
        counts: The count of each of its flags, and of `mask`.
        extras: Other arrays that were copied along with them.
    """

    values: dict[str, RowSummaries]
    counts: dict[str, Array]
    extras: dict[str, Array]

    def fraction(self, hits: Array, of: Array | None = None) -> RowSummaries:
        """`hits` out of the `valid` tokens, or out of `of`. The rest count as non-finite."""
        n = self.counts["valid"] if of is None else of
        return fraction(hits, n, self.counts["mask"] - n)


def summarise(
    metrics: Mapping[str, RowSummaries], only: list[int] | None = None
) -> dict[str, Summary]:
    """Pool each metric's rows, or `only` some, as one micro-batch. All have equally many rows."""
    fields = np.array(list(metrics.values())).swapaxes(0, 1)
    n, total, m2, low, high, nonfinite = fields if only is None else fields[..., only]
    with np.errstate(over="ignore", invalid="ignore"):  # Huge values have no variance.
        count, grand_total = n.sum(1), total.sum(1)
        means = grand_total / np.maximum(count, 1)
        m2 = (m2 + _m2_between(n, total, means[:, None])).sum(1)
    low, high = low.min(1, initial=np.inf), high.max(1, initial=-np.inf)
    pooled = np.array([count, grand_total, m2, low, high, nonfinite.sum(1)]).T.tolist()
    return {name: _summary(*each) for name, each in zip(metrics, pooled, strict=True)}


def _summary(
    n: float, total: float, m2: float, low: float, high: float, nonfinite: float
) -> Summary:
    if not n:
        return Summary(nonfinite=int(nonfinite))
    return Summary(int(n), total, 0.0 if low >= high else m2, low, high, int(nonfinite))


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

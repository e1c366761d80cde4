"""The host's arithmetic: one metric's summary for each row, as float64 arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlvitals.summary import Summary

Array = NDArray[np.float64]


class Rows(NamedTuple):
    """The fields of `Summary`, with an entry per row. An empty row's `low` is ∞, `high` is -∞."""

    n: Array
    total: Array
    m2: Array
    low: Array
    high: Array
    nonfinite: Array

    def negated(self) -> Rows:
        return self._replace(total=0.0 - self.total, low=0.0 - self.high, high=0.0 - self.low)

    def merged(self, starts: NDArray[Any]) -> Rows:
        """Pool each run of rows that begins at one of `starts`, which must strictly increase."""
        n, total = np.add.reduceat(self.n, starts), np.add.reduceat(self.total, starts)
        means = np.repeat(total / np.maximum(n, 1), np.diff(starts, append=len(self.n)))
        return Rows(
            n,
            total,
            np.add.reduceat(self._m2_about(means), starts),
            np.minimum.reduceat(self.low, starts),
            np.maximum.reduceat(self.high, starts),
            np.add.reduceat(self.nonfinite, starts),
        )

    def summary(self) -> Summary:
        """Pool all rows, as one micro-batch."""
        count, nonfinite = int(self.n.sum()), int(self.nonfinite.sum())
        if not count:
            return Summary(nonfinite=nonfinite)
        total, low, high = float(self.total.sum()), float(self.low.min()), float(self.high.max())
        m2 = float(self._m2_about(total / count).sum()) if low < high else 0.0
        return Summary(count, total, m2, low, high, nonfinite)

    def _m2_about(self, mean: Array | float) -> Array:
        """Chan's formula."""
        gap = self.total / np.maximum(self.n, 1) - mean
        return self.m2 + self.n * gap * gap


def share(hits: Array, n: Array, nonfinite: Array | None = None) -> Rows:
    """Rows of `n` observations, of which `hits` are 1 and the rest are 0."""
    return Rows(
        n,
        hits,
        hits * (n - hits) / np.maximum(n, 1),
        np.where(n > 0, hits == n, np.inf),
        np.where(n > 0, hits > 0, -np.inf),
        np.zeros_like(n) if nonfinite is None else nonfinite,
    )


def singles(values: Array, counted: NDArray[np.bool_] | bool = True) -> Rows:
    """Rows of one observation each, or of none where `counted` is false."""
    finite = np.isfinite(values)
    good = finite & counted
    return Rows(
        good.astype(np.float64),
        np.where(good, values, 0.0),
        np.zeros_like(values),
        np.where(good, values, np.inf),
        np.where(good, values, -np.inf),
        (~finite & counted).astype(np.float64),
    )

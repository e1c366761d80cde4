"""Reading an alert's evidence from the store."""

from functools import cached_property

import numpy as np

from rlvitals_service.alerts.evidence import Moments
from rlvitals_service.store import series, streams
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Change


class SnapshotReader:
    """A `StepReader` on a read transaction, so no push waits for it."""

    def __init__(self, tx: Transaction, change: Change) -> None:
        self._tx = tx
        self._stream, self._attempt = change.stream, change.attempt

    def labels(self) -> set[str]:
        return self._contents.labels

    def metrics(self) -> set[str]:
        return self._contents.metrics

    def read(self, metric: str, by: str | None, first: int, last: int) -> dict[str, Moments]:
        return self._read(metric, by, series.Window(self._stream, first, last, self._attempt))

    def read_earlier(self, metric: str, by: str | None, step: int) -> dict[str, Moments]:
        # A backlog may be read after a rollback, so prefer this attempt to what counts by now.
        found = self.read(metric, by, step, step)
        return found or self._read(metric, by, series.Window(self._stream, step, step))

    @cached_property
    def _contents(self) -> streams.Contents:
        stream = streams.get(self._tx, self._stream)
        assert stream  # The change was read from the same snapshot.
        return stream.contents

    @np.errstate(all="ignore")  # Absurd values overflow, and then no part stands out.
    def _read(self, metric: str, by: str | None, window: series.Window) -> dict[str, Moments]:
        tables = series.read(self._tx, window, metric, by)
        return {value: _moments(table) for value, table in tables.items()}


def _moments(table: Table) -> Moments:
    sums = table.sum(axis=0).tolist()
    m2 = float(np.nansum(table[:, Column.M2]))  # It is NaN where the sender gave no deviation.
    return Moments(sums[Column.COUNT], sums[Column.SUM], m2, sums[Column.NONFINITE])

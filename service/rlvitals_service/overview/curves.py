"""A run's metrics as arrays, for comparing with other runs'."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlvitals.summary import UNLABELLED
from rlvitals_service.steps import State
from rlvitals_service.store import columns, metric_names, series, streams
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction

MAIN_ROLES = ("trainer", "driver")


class MetricName(NamedTuple):
    """`role` is None for the trainer's and the driver's metrics, which count the same steps."""

    role: str | None
    metric: str


class Curves:
    """The closed steps of one run at which a metric has a finite mean."""

    def __init__(self, tx: Transaction, run_streams: Sequence[streams.Stream]) -> None:
        self.run = run_streams[0].run
        self._tx = tx
        # If both have a metric, the trainer's hides the driver's.
        self.streams = {
            MetricName(None if stream.role in MAIN_ROLES else stream.role, metric): stream
            for stream in sorted(run_streams, key=lambda each: each.role == "trainer")
            for metric in metric_names.readable(stream)
        }

    def table(self, name: MetricName) -> Table:
        stream = self.streams.get(name)
        found = series.read(self._tx, series.Window(stream.id), name.metric) if stream else {}
        rows = found.get(UNLABELLED, columns.table([]))
        kept: Table = rows[np.isfinite(means(rows)) & (rows[:, Column.STATE] != State.OPEN)]
        return kept


@np.errstate(all="ignore")
def means(rows: Table) -> Table:
    return rows[:, Column.SUM] / rows[:, Column.COUNT]

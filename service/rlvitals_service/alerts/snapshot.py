"""Reading an alert's evidence from the store."""

from functools import cached_property
from itertools import islice

import numpy as np

from rlvitals_service.alerts.evidence import ByStep, Moments
from rlvitals_service.store import series, streams
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Change

_COLUMNS = [Column.STEP, Column.COUNT, Column.SUM, Column.M2, Column.NONFINITE, Column.MAX]


class SnapshotReader:
    """A `StepReader` on a read transaction, so no push waits for it. It reads a thing once."""

    def __init__(self, tx: Transaction, change: Change) -> None:
        self._tx = tx
        self._stream, self._attempt = change.stream, change.attempt
        self._position = change.id
        self._seen: dict[tuple[str, str | None, series.Window], dict[str, ByStep]] = {}

    def labels(self) -> set[str]:
        return self._contents.labels

    def metrics(self) -> set[str]:
        return self._contents.metrics

    def is_imported_average(self, metric: str) -> bool:
        return self._contents.is_history(self._position) and metric in self._contents.unpooled

    def read(self, metric: str, by: str | None, first: int, last: int) -> dict[str, ByStep]:
        return self._read(metric, by, series.Window(self._stream, first, last, self._attempt))

    def read_earlier(self, metric: str, by: str | None, step: int) -> dict[str, ByStep]:
        # A backlog may be read after a rollback, so prefer this attempt to what counts by now.
        found = self.read(metric, by, step, step)
        return found or self._read(metric, by, series.Window(self._stream, step, step))

    @cached_property
    def _contents(self) -> streams.Contents:
        stream = streams.get(self._tx, self._stream)
        assert stream  # The change was read from the same snapshot.
        return stream.contents

    def _read(self, metric: str, by: str | None, window: series.Window) -> dict[str, ByStep]:
        if metric not in self._contents.metrics:
            return {}
        if (key := (metric, by, window)) not in self._seen:
            self._seen[key] = _by_step(series.read(self._tx, window, metric, by))
        return self._seen[key]


@np.errstate(all="ignore")  # Absurd values overflow, and then no part stands out.
def _by_step(tables: dict[str, Table]) -> dict[str, ByStep]:
    if not tables:
        return {}
    table = np.concatenate(list(tables.values()))  # One pass, for there may be one for each rank.
    # Where the sender gave no deviations, that of its maximum is still known.
    highest_deviation = table[:, Column.MAX] - table[:, Column.SUM] / table[:, Column.COUNT]
    table[:, Column.M2] = np.fmax(table[:, Column.M2], highest_deviation**2)
    cells = table[:, _COLUMNS]
    cells[np.isnan(cells)] = 0.0
    rows = iter(cells.tolist())
    return {
        value: {int(row[0]): Moments._make(row[1:]) for row in islice(rows, len(own))}
        for value, own in tables.items()
    }

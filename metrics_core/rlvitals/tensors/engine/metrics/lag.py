"""How many policy versions the sampler is behind: the metric `staleness` and the slice `lag`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from rlvitals.catalog import LAG_LABEL
from rlvitals.devices.results import DeviceResult
from rlvitals.readings import Readings
from rlvitals.stats import Stats
from rlvitals.summary import UNLABELLED, Summary
from rlvitals.tensors.engine.breakdown import add_slices
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Tokens, unpack
from rlvitals.tensors.engine.measurements import KernelStats, TensorMeasurement, run_kernel
from rlvitals.tensors.engine.metrics.given import as_given
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import MetricTable, Partition, RowSummaries, SequenceTable

_BUCKETS = (UNLABELLED, "0", "1", "2-3", "4+")
"""The values of the slice. The first is for a lag that is unknown or negative."""


def with_lag(
    measured: KernelStats,
    lag: Tokens | float,
    grid: Grid,
    inputs: Sequence[Tensor],
    constants: Sequence[Any] = (),
) -> Stats:
    """Slice `measured` by lag, and add `staleness`, without waiting for the device.

    Args:
        grid: What the kernel of `measured` ran on, as are `inputs` and `constants`.
    """
    given = unpack("lag", lag)
    given = given._replace(data=given.data.float())
    lags = grid.spread(given)
    staleness = run_kernel(_STALENESS[measured.source], grid, [lags])
    if not grid.is_per_token(given):
        return Stats(_BySequenceLag(measured, _bucket(grid.per_sequence(given))), staleness)
    # The kernel runs again on a copy of the rows for each bucket, with only its tokens counted.
    numbers = torch.arange(len(_BUCKETS), device=grid.device)[:, None, None]
    masks = (grid.mask & (_bucket(lags) == numbers)).flatten(0, 1)
    repeated = [each.repeat(len(_BUCKETS), 1) for each in inputs]
    outputs = reduce(measured.kernel, masks, repeated, constants, precision(*inputs[:2]))
    return Stats(_ByTokenLag(measured, outputs), staleness)


def _bucket(lags: Tensor) -> Tensor:
    """Each lag's position in `_BUCKETS`. A fraction rounds up, since only 0 is not stale."""
    lags = torch.where(lags < math.inf, lags, -1.0)
    return (lags >= 0).byte() + (lags > 0) + (lags > 1) + (lags > 3)


class _ByLag(TensorMeasurement):
    """Another measurement, with the slice `lag` added when it is read."""

    def __init__(self, measured: KernelStats, by_lag: Tensor) -> None:
        super().__init__(measured.source, measured.sequences, DeviceResult(by_lag))
        self._measured = measured

    @property
    def rows(self) -> int:
        return self._measured.rows

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._measured.nbytes

    @property
    def results(self) -> Sequence[DeviceResult]:
        return (self._result, *self._measured.results)

    @property
    def kind(self) -> Hashable:
        return type(self), self._measured.kind


class _BySequenceLag(_ByLag):
    """`by_lag` is each sequence's bucket."""

    def read_together(self, alike: Sequence[_ByLag], labels: Sequence[Labels] = ()) -> Readings:
        table = self._measured.table([each._measured for each in alike])
        buckets = np.concatenate([each._result.to_host()[0] for each in alike], dtype=np.intp)
        return self._measured.readings(table, labels, {LAG_LABEL: Partition(buckets, _BUCKETS)})


class _ByTokenLag(_ByLag):
    """`by_lag` is the kernel's outputs, for the rows of one bucket after another."""

    def read_together(self, alike: Sequence[_ByLag], labels: Sequence[Labels] = ()) -> Readings:
        measured = [each._measured for each in alike]
        readings = self._measured.read_together(measured, labels)
        outputs = [each._result.to_host()[0] for each in alike]
        by_bucket = [each.reshape(len(each), len(_BUCKETS), -1, 1) for each in outputs]
        slices: dict[str, dict[str, Summary]] = {}
        for index, bucket in enumerate(_BUCKETS):
            table = self._measured.table(measured, [each[:, index] for each in by_bucket])
            metrics = self._measured.metrics(table)
            metrics.pop("seq_rejection_fraction", None)  # A sequence may lie in several buckets.
            for name, part in MetricTable(metrics, table.batches).totals().items():
                if part.count or part.nonfinite:
                    slices.setdefault(name, {})[bucket] = part
        # The two passes may round differently, and the sidecar refuses slices that don't add up.
        # The slice with the largest sum takes the difference, since it is changed least by it.
        for name, parts in slices.items():
            largest = max(parts, key=lambda bucket: (abs(parts[bucket].sum), parts[bucket].count))
            rest = sum([part.sum for bucket, part in parts.items() if bucket != largest])
            parts[largest] = structs.replace(parts[largest], sum=readings.stats[name].sum - rest)
        add_slices(readings.stats, LAG_LABEL, slices)
        return readings


def _staleness_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    """A lag that is unknown is left out. It is no fault, so it does not count as non-finite."""
    rows = table.values["value"]
    return {"staleness": rows._replace(nonfinite=np.zeros_like(rows.n))}


_STALENESS = {
    call: replace(as_given("staleness"), name=f"{call}(lag=...)", metrics=_staleness_metrics)
    for call in ("mismatch_stats", "correct")
}

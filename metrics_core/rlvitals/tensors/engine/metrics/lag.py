"""How many policy versions the sampler is behind: the metric `staleness` and the slice `lag`."""

import math
from collections.abc import Sequence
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
from rlvitals.tensors.engine.breakdown import add_slices, summarise_by
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Grid, Tokens, unpack
from rlvitals.tensors.engine.measurements import KernelStats, TensorMeasurement, run_kernel
from rlvitals.tensors.engine.metrics.given import as_given
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.reduction import reduce
from rlvitals.tensors.engine.rows import RowSummaries, SequenceTable, summarise

_Summaries = dict[str, Summary]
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
    def nbytes(self) -> int:
        return self._result.nbytes + self._measured.nbytes

    @property
    def results(self) -> Sequence[DeviceResult]:
        return (self._result, *self._measured.results)

    def read(self, labels: Labels | None = None) -> Readings:
        readings = self._measured.read(labels)
        add_slices(readings.stats, LAG_LABEL, self._parts(readings.stats, *self._result.to_host()))
        return readings

    def _parts(self, totals: _Summaries, by_lag: Any) -> dict[str, _Summaries]:
        """For each bucket, the summary of each metric."""
        raise NotImplementedError


class _BySequenceLag(_ByLag):
    """`by_lag` is each sequence's bucket."""

    def _parts(self, totals: _Summaries, by_lag: Any) -> dict[str, _Summaries]:
        metrics = self._measured.metrics(self._measured.table())
        return summarise_by(metrics, [_BUCKETS[each] for each in by_lag.tolist()])


class _ByTokenLag(_ByLag):
    """`by_lag` is the kernel's outputs, for the rows of one bucket after another."""

    def _parts(self, totals: _Summaries, by_lag: Any) -> dict[str, _Summaries]:
        parts = {}
        for bucket, outputs in zip(_BUCKETS, np.split(by_lag, len(_BUCKETS), 1), strict=True):
            metrics = self._measured.metrics(self._measured.table(outputs))
            metrics.pop("seq_rejection_fraction", None)  # A sequence may lie in several buckets.
            parts[bucket] = summarise(metrics)
        # The two passes may round differently, and the sidecar refuses slices that don't add up.
        # The slice with the largest sum takes the difference, since it is changed least by it.
        for name in parts[UNLABELLED]:
            sums = {bucket: part[name].sum for bucket, part in parts.items()}
            largest = max(sums, key=lambda bucket: abs(sums[bucket]))
            rest = sum([each for bucket, each in sums.items() if bucket != largest])
            parts[largest][name] = structs.replace(
                parts[largest][name], sum=totals[name].sum - rest
            )
        return parts


def _staleness_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    """A lag that is unknown is left out. It is no fault, so it does not count as non-finite."""
    rows = table.values["value"]
    return {"staleness": rows._replace(nonfinite=np.zeros_like(rows.n))}


_STALENESS = {
    call: replace(as_given("staleness"), name=f"{call}(lag=...)", metrics=_staleness_metrics)
    for call in ("mismatch_stats", "correct")
}

"""The host's half of `correct`: rates, weight statistics and histograms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals.histogram import HIGHEST_BIN, LOWEST_BIN, Histogram
from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import bin_of, histogram, to_readings
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.parcel import Parcel
from rlvitals.tensors.engine.plan import Plan, Rule
from rlvitals.tensors.engine.rows import Array, Rows, share
from rlvitals.tensors.engine.table import Columns, Table


class Verdicts:
    """A `Part` of `Stats`. It counts the device's own decisions, so its rates match the mask.

    Args:
        found: Under a rule's name, its tally of tokens or its value per sequence, and under
            `<name> keeps` its decisions. `weight` is per sequence, and `divisor` normalises.
    """

    __slots__ = ("_names", "_parcel", "_plan", "_table", "sequences")

    def __init__(self, plan: Plan, table: Table, found: Mapping[str, Tensor]) -> None:
        self._plan, self._table, self.sequences = plan, table, table.sequences
        self._names, self._parcel = tuple(found), Parcel(*found.values())

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._parcel.nbytes

    def read(self, labels: Labels | None = None) -> Readings:
        plan, columns = self._plan, self._table.columns()
        arrays = [each.ravel().astype(np.float64) for each in self._parcel.open()]
        found = dict(zip(self._names, arrays, strict=True))
        metrics = plan.kernel.metrics(columns)
        metrics |= _rejection(plan, columns, found) | _weights(columns, found)
        histograms = {
            rule.name: _histogram(rule, columns, found[rule.name])
            for rule in plan.by_token + plan.by_sequence
        }
        return msgspec.structs.replace(to_readings(metrics, labels), histograms=histograms)


def _rejection(plan: Plan, columns: Columns, found: Mapping[str, Array]) -> dict[str, Rows]:
    counts, tokens = columns.counts, columns.counts["mask"]
    kept, alone = counts[plan.kept], {rule.name: counts[rule.name] for rule in plan.by_token}
    for rule in plan.by_sequence:
        keeps = found[f"{rule.name} keeps"]
        kept, alone[rule.name] = kept * keeps, counts["valid"] * keeps
    return {
        "rejection_fraction": share(tokens - kept, tokens),
        "seq_rejection_fraction": share(np.sign(tokens - kept), np.sign(tokens)),
    } | {CRITERION_PREFIX + name: share(tokens - left, tokens) for name, left in alone.items()}


def _weights(columns: Columns, found: Mapping[str, Array]) -> dict[str, Rows]:
    tokens, n = columns.counts["mask"], columns.counts["valid"]
    if "weight" in columns.values:
        rows, weighted = columns.values["weight"], columns.counts.get("weighted", n)
    else:
        weight: Any = found.get("weight", 1.0)
        low, high = np.where(n > 0, weight, np.inf), np.where(n > 0, weight, -np.inf)
        rows = Rows(n, n * weight, np.zeros_like(n), low, high, tokens - n)
        weighted = n * (weight > 0)
    # The non-finite tokens join in, at their weight of 0.
    by = found.get("divisor", 1.0)
    m2 = rows.m2 + rows.total**2 * (tokens - n) / np.maximum(n * tokens, 1)
    low = np.where(n < tokens, 0.0, rows.low)
    high = np.where(n < tokens, np.maximum(rows.high, 0.0), rows.high)
    rows = Rows(tokens, rows.total / by, m2 / by**2, low / by, high / by, np.zeros_like(n))
    return {"is_weight": rows, "zero_weight_fraction": share(tokens - weighted, tokens)}


def _histogram(rule: Rule, columns: Columns, found: Array) -> Histogram:
    tokens, finite = columns.counts["mask"], columns.counts["valid"]
    if rule.unit == "token":
        highest = bin_of(columns.values[rule.token_score].high)
        bins, counts = np.arange(LOWEST_BIN, HIGHEST_BIN, dtype=np.float64), found.copy()
        counts[0] = finite.sum() - counts[1:].sum()  # Places that do not count were tallied at 0.
    else:
        bins = highest = bin_of(np.abs(found) if rule.plane == "x" else found)
        counts = finite
    return histogram(
        np.append(bins, HIGHEST_BIN),
        np.append(counts, (tokens - finite).sum()),
        np.where(finite < tokens, HIGHEST_BIN, highest)[tokens > 0],
        rule.bounds,
    )

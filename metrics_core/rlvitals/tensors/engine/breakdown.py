"""From a row per sequence to readings: totals, slices, lengths, histograms and worst sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rlvitals.catalog import LENGTH_LABEL
from rlvitals.histogram import BINS_PER_OCTAVE, HIGHEST_BIN, LOWEST_BIN, Histogram, bin_start
from rlvitals.outliers import WORST_KEPT, Outlier, worst_of
from rlvitals.readings import Readings
from rlvitals.summary import Summary
from rlvitals.tensors.engine.labels import Labels, read_ids, read_slices
from rlvitals.tensors.engine.rows import Array, Indices, MetricTable, Partition, RowSummaries
from rlvitals.wire import safe_label

_BY_LENGTH = ("k3", "rejection_fraction", "seq_rejection_fraction")
_LENGTH_BUCKETS = ["1", "1", *(f"{2**bit}-{2 ** (bit + 1) - 1}" for bit in range(1, 64))]
"""By the bit length of a count of tokens. Powers of two mean the same in every batch and run."""


def to_readings(
    metrics: Mapping[str, RowSummaries],
    batches: Indices,
    labels: Sequence[Labels],
    whole: Mapping[str, RowSummaries] | None = None,
    more_slices: Mapping[str, Partition] | None = None,
) -> Readings:
    """Pool the rows of some micro-batches, in total and under each label.

    Args:
        batches: The number of each row's micro-batch.
        labels: Those of each micro-batch, all of one kind, or none at all.
        whole: If the rows are shards, the metrics of their whole sequences. Lengths and the worst
            sequences are then taken from these.
        more_slices: Labels that were measured, rather than given.
    """
    table, whole = MetricTable(metrics, batches), whole or metrics
    stats, rejection = table.totals(), whole.get("rejection_fraction")
    # These two shares count every token of a row. A `k3` from `measure` may be one per sequence.
    if tokens := rejection or metrics.get("saturated_fraction"):
        bit_lengths = np.frexp(tokens.n + tokens.nonfinite)[1].astype(np.intp)
        lengths = Partition(bit_lengths, _LENGTH_BUCKETS)
        add_slices(stats, LENGTH_LABEL, table.slices(lengths, _BY_LENGTH))
    for label, partition in {**read_slices(labels), **(more_slices or {})}.items():
        add_slices(stats, label, table.slices(partition))
    if "k3" in metrics and (ids := read_ids(labels)):
        return Readings(stats, worst=_worst_sequences(whole["k3"], rejection, ids))
    return Readings(stats)


def add_slices(
    stats: dict[str, Summary], label: str, slices: Mapping[str, dict[str, Summary]]
) -> None:
    """Add one label to `stats`. `slices` holds each metric's summaries by the label's value."""
    for name, by_value in slices.items():
        if by_value:
            total = stats[name]
            stats[name] = msgspec.structs.replace(total, by=(total.by or {}) | {label: by_value})


def bin_of(scores: Array) -> Array:
    """The histogram bin of each score. NaN goes with the infinite ones."""
    top = bin_start(HIGHEST_BIN - 1)
    mantissa, exponent = np.frexp(np.clip(scores, bin_start(LOWEST_BIN + 1) / 2, top))
    bins = np.floor((exponent + 2 * mantissa - 2) * BINS_PER_OCTAVE)
    return np.where(scores < np.inf, np.maximum(bins, LOWEST_BIN), HIGHEST_BIN)


def histogram(
    token_bins: Array,
    tokens: Array,
    sequence_bins: Array,
    bounds: tuple[float | None, float | None],
) -> Histogram:
    """Count `tokens[i]` tokens in `token_bins[i]`, and a sequence in each of `sequence_bins`."""
    size = HIGHEST_BIN - LOWEST_BIN + 1
    by_tokens = np.bincount((token_bins - LOWEST_BIN).astype(np.intp), tokens, size)
    by_sequences = np.bincount((sequence_bins - LOWEST_BIN).astype(np.intp), None, size)
    used = np.flatnonzero(by_tokens + by_sequences)
    counts = by_tokens[used].astype(np.int64).tolist(), by_sequences[used].tolist()
    return Histogram((used + LOWEST_BIN).tolist(), *counts, *bounds)


def _worst_sequences(
    k3: RowSummaries, rejection: RowSummaries | None, ids: Sequence[Any]
) -> list[Outlier]:
    """Go from the worst down, until there are enough ids and no later row can tie with them."""
    means, tokens = k3.total / np.maximum(k3.n, 1), k3.n + k3.nonfinite
    order = np.lexsort((-means, k3.nonfinite == 0))
    candidates: list[Outlier] = []
    seen: set[str] = set()
    for row in order[tokens[order] > 0].tolist():
        if len(seen) >= WORST_KEPT and means[row] != candidates[-1].k3:
            break
        rejected = int(rejection.total[row]) if rejection else None
        counts = int(tokens[row]), int(k3.nonfinite[row]), rejected
        candidates.append(Outlier(safe_label(ids[row]), float(means[row]), *counts))
        seen.add(candidates[-1].id)
    return worst_of(candidates)

"""From a row per sequence to readings: totals, slices, lengths, histograms and worst sequences."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from rlvitals.catalog import LENGTH_LABEL
from rlvitals.histogram import BINS_PER_OCTAVE, HIGHEST_BIN, LOWEST_BIN, Histogram, bin_start
from rlvitals.outliers import Outlier, worst_of
from rlvitals.readings import Readings
from rlvitals.summary import Summary
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.rows import Array, RowSummaries, summarise

_BY_LENGTH = ("k3", "rejection_fraction", "seq_rejection_fraction")


def to_readings(
    metrics: Mapping[str, RowSummaries],
    labels: Labels | None,
    whole: Mapping[str, RowSummaries] | None = None,
) -> Readings:
    """Pool the rows of one micro-batch, in total and under each label.

    Args:
        whole: If the rows are shards, the metrics of their whole sequences. Lengths and the worst
            sequences are then taken from these.
    """
    stats, whole = summarise(metrics), whole or metrics
    rejection = whole.get("rejection_fraction")
    # These two shares count every token of a row. A `k3` from `measure` may be one per sequence.
    if tokens := rejection or metrics.get("saturated_fraction"):
        by_length = {name: metrics[name] for name in _BY_LENGTH if name in metrics}
        lengths = (tokens.n + tokens.nonfinite).astype(np.int64).tolist()
        add_slices(stats, LENGTH_LABEL, summarise_by(by_length, list(map(_length_bucket, lengths))))
    if labels is None:
        return Readings(stats)
    for label, values in labels.slices.items():
        add_slices(stats, label, summarise_by(metrics, values.texts()))
    if labels.ids is None or "k3" not in metrics:
        return Readings(stats)
    return Readings(stats, worst=_worst_sequences(whole["k3"], rejection, labels.ids.texts()))


def summarise_by(
    metrics: Mapping[str, RowSummaries], values: Sequence[str]
) -> dict[str, dict[str, Summary]]:
    """Pool the rows that share a value of some label. `values` holds each row's."""
    members: dict[str, list[int]] = {}
    for row, value in enumerate(values):
        members.setdefault(value, []).append(row)
    return {value: summarise(metrics, rows) for value, rows in members.items()}


def add_slices(
    stats: dict[str, Summary], label: str, parts: Mapping[str, Mapping[str, Summary]]
) -> None:
    """Add one label to `stats`. `parts` holds the summaries under each of its values."""
    for name, total in stats.items():
        by_value = {
            value: part[name]
            for value, part in parts.items()
            if name in part and part[name].count + part[name].nonfinite
        }
        if by_value:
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


def _length_bucket(tokens: int) -> str:
    """Powers of two, so that buckets mean the same in every batch and run."""
    first = 1 << max(0, tokens.bit_length() - 1)
    return f"{first}-{2 * first - 1}" if first > 1 else "1"


def _worst_sequences(
    k3: RowSummaries, rejection: RowSummaries | None, ids: Sequence[str]
) -> list[Outlier]:
    means, tokens = k3.total / np.maximum(k3.n, 1), k3.n + k3.nonfinite
    return worst_of(
        Outlier(
            ids[row],
            float(means[row]),
            int(tokens[row]),
            int(k3.nonfinite[row]),
            int(rejection.total[row]) if rejection else None,
        )
        for row in np.flatnonzero(tokens).tolist()
    )

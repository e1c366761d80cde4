"""Reading histograms and worst sequences over some steps."""

import msgspec

from rlvitals.histogram import Histogram, bin_start, merge_histograms
from rlvitals.outliers import Outlier
from rlvitals.readings import pool
from rlvitals_service.intake import codec
from rlvitals_service.store import series
from rlvitals_service.store.database import Transaction

_MERGE_EVERY = 256  # Histograms are merged on the way, so that a long range takes little memory.
MAX_WORST_STEPS = 100


class Bin(msgspec.Struct):
    """The scores from `start` up to `end`. Null is infinity: what every threshold rejects."""

    start: float | None
    end: float | None
    tokens: int
    sequences: int


class CriterionHistogram(msgspec.Struct):
    """`lower` and `upper` are the bounds in force, or null if there is none or it varied."""

    criterion: str
    lower: float | None
    upper: float | None
    bins: list[Bin]


class StepWorst(msgspec.Struct):
    step: int
    sequences: list[Outlier]


class Detail(msgspec.Struct):
    """Histograms pooled over the steps, and the worst sequences of each of the last steps."""

    histograms: list[CriterionHistogram]
    worst: list[StepWorst]


def collect(tx: Transaction, window: series.Window) -> tuple[dict[str, Histogram], list[StepWorst]]:
    """Each criterion's histogram over the window, and the worst sequences of its last steps."""
    histograms: dict[str, list[Histogram]] = {}
    worst: list[StepWorst] = []
    for step, parts in series.scan(tx, window, codec.decode_detail):
        readings = pool([part for _, part in parts])
        for criterion, histogram in readings.histograms.items():
            pending = histograms.setdefault(criterion, [])
            pending.append(histogram)
            if len(pending) > _MERGE_EVERY:
                pending[:] = [merge_histograms(pending)]
        if readings.worst:
            worst.append(StepWorst(step.step, readings.worst))
            del worst[:-MAX_WORST_STEPS]
    return {name: merge_histograms(pending) for name, pending in sorted(histograms.items())}, worst


def read(tx: Transaction, window: series.Window) -> Detail:
    histograms, worst = collect(tx, window)
    return Detail([_with_bin_edges(name, each) for name, each in histograms.items()], worst)


def _with_bin_edges(criterion: str, histogram: Histogram) -> CriterionHistogram:
    counts = zip(histogram.bins, histogram.tokens, histogram.sequences, strict=True)
    bins = [Bin(bin_start(index), bin_start(index + 1), *rest) for index, *rest in counts]
    return CriterionHistogram(criterion, histogram.lower, histogram.upper, bins)

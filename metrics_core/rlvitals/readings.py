"""Everything measured over some tokens: the unit that is sent, stored and pooled."""

from collections.abc import Sequence

import msgspec

from rlvitals.histogram import Histogram, merge_histograms
from rlvitals.outliers import Outlier, worst_of
from rlvitals.summary import Summary, merge_named


class Readings(msgspec.Struct, omit_defaults=True):
    """What is known of a micro-batch, a rank's step or a whole step.

    Attributes:
        stats: By metric.
        histograms: By rejection criterion.
        worst: The few sequences with the highest k3, if the caller gave ids.
    """

    stats: dict[str, Summary] = {}
    histograms: dict[str, Histogram] = {}
    worst: list[Outlier] = []


def pool(parts: Sequence[Readings]) -> Readings:
    """Merge readings exactly. Order matters only to the last bit of a sum."""
    if len(parts) == 1:
        return parts[0]
    histograms: dict[str, list[Histogram]] = {}
    for part in parts:
        for criterion, histogram in part.histograms.items():
            histograms.setdefault(criterion, []).append(histogram)
    return Readings(
        merge_named(part.stats for part in parts),
        {criterion: merge_histograms(each) for criterion, each in histograms.items()},
        worst_of(outlier for part in parts for outlier in part.worst),
    )

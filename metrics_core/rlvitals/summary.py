"""One metric over some observations, kept as sums and counts so that merging is exact."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

UNLABELLED = ""
"""In a breakdown, the value that stands for the observations without that label."""

_MAX_COUNT = 2**64 - 1  # Only nonsense counts get this far, and a larger integer can't be stored.


class Summary(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Sums and counts of one metric. Merge with `+`; `mean` divides last.

    Attributes:
        count: Finite observations.
        sum: Their sum.
        m2: Their squared deviations from `mean`, summed. None if any part left it out.
        min: The lowest, or None if any part left it out. `max` likewise.
        nonfinite: NaN and infinite observations, which enter nothing else.
        batches: Non-empty micro-batches behind this summary.
        mean_sum: The sum of their means. None when each of them is `mean`.
        by: The same observations partitioned by each label: label, then value, then part.
    """

    # The field order is part of the database format: only append.
    count: int = 0
    sum: float = 0.0
    m2: float | None = None
    min: float | None = None
    max: float | None = None
    nonfinite: int = 0
    batches: int = 1
    mean_sum: float | None = None
    by: dict[str, dict[str, Summary]] | None = None

    @property
    def mean(self) -> float | None:
        """None without observations, because zero would look healthy."""
        return _ratio(self.sum, self.count)

    @property
    def variance(self) -> float | None:
        """The population variance."""
        return _ratio(self.m2, self.count)

    @property
    def mean_of_means(self) -> float | None:
        """The plain average of the micro-batches' means: what a naive logger would show."""
        if self.mean_sum is None or not self.count:
            return self.mean
        return _ratio(self.mean_sum, self.batches)

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, Summary):
            return NotImplemented
        return merge((self, other))


_EMPTY = Summary()


def _ratio(total: float | None, count: int) -> float | None:
    return total / count if count and total is not None and math.isfinite(total) else None


def merge(parts: Sequence[Summary]) -> Summary:
    """Pool any number of summaries. Variances merge by Chan's formula."""
    if len(parts) == 1:
        return parts[0]
    # One plain loop, because the sidecar runs it on every value that it is sent.
    count = nonfinite = batches = 0
    total = mean_sum = 0.0
    m2: float | None = 0.0
    low: float | None = math.inf
    high: float | None = -math.inf
    is_sliced, last = False, _EMPTY
    for part in parts:
        nonfinite += part.nonfinite
        if part.by:
            is_sliced = True
        if not (n := part.count):
            continue
        last, mean = part, part.sum / n
        if m2 is None or part.m2 is None:
            m2 = None
        else:
            gap = mean - total / count if count else 0.0
            m2 += part.m2 + gap * gap * (count * n / (count + n))
        if low is not None and (part.min is None or part.min < low):
            low = part.min
        if high is not None and (part.max is None or part.max > high):
            high = part.max
        count += n
        total += part.sum
        batches += part.batches
        mean_sum += mean * part.batches if part.mean_sum is None else part.mean_sum

    by = _merge_breakdowns(parts) if is_sliced else None
    if count + nonfinite + batches > _MAX_COUNT:
        count, nonfinite, batches = (min(each, _MAX_COUNT) for each in (count, nonfinite, batches))
    if count == last.count:  # At most one part has observations, so keep its fields exactly.
        return msgspec.structs.replace(last, nonfinite=nonfinite, by=by)
    return Summary(count, total, m2, low, high, nonfinite, batches, mean_sum, by)


def merge_named(mappings: Iterable[Mapping[str, Summary]]) -> dict[str, Summary]:
    """Pool summaries that share a name. A name that only some mappings hold is fine."""
    grouped: defaultdict[str, list[Summary]] = defaultdict(list)
    for mapping in mappings:
        for name, summary in mapping.items():
            grouped[name].append(summary)
    return {name: merge(parts) for name, parts in grouped.items()}


def split(summary: Summary, label: str) -> dict[str, Summary]:
    """Partition a summary by the values of one label."""
    if summary.by and label in summary.by:
        return summary.by[label]
    return {UNLABELLED: _without_slices(summary)}


def labelled(summary: Summary, labels: Mapping[str, str]) -> Summary:
    """Give each label's value to the observations that don't have that label yet."""
    by = dict(summary.by or {})
    for label, value in labels.items():
        parts = dict(split(summary, label))
        if rest := parts.pop(UNLABELLED, None):
            parts[value] = parts[value] + rest if value in parts else rest
        by[label] = parts
    return msgspec.structs.replace(summary, by=by)


def _without_slices(summary: Summary) -> Summary:
    return msgspec.structs.replace(summary, by=None) if summary.by else summary


def _merge_breakdowns(parts: Sequence[Summary]) -> dict[str, dict[str, Summary]]:
    labels = {label for part in parts if part.by for label in part.by}
    observed = [part for part in parts if part.count or part.nonfinite or part.by]
    return {label: merge_named(split(part, label) for part in observed) for label in sorted(labels)}

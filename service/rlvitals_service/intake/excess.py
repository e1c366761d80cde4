"""Dropping the metric names, labels and slices that pass a limit, and nothing else.

Room is given out record by record, so the result does not depend on how records are batched. It is
never given back, so whatever is dropped from one record of a step is dropped from all of them. A
series therefore has all of a step's observations or none.

The *main* metrics are the built-in ones and those that alert rules watch. Their names are always
taken, and their slices are counted apart from the other metrics'.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection

import msgspec

from rlvitals import catalog
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.summary import UNLABELLED, Summary, merge
from rlvitals_service.intake import limits

BUILT_IN_METRICS = frozenset(
    {*catalog.METRICS, *(catalog.CRITERION_PREFIX + name for name in CRITERIA)}
)

# The wording never varies with the step, because a reporter logs each different warning once.
_TOO_MANY_METRICS = (
    f"new metric names are dropped, past the limit of {limits.MAX_METRICS:,} metric names. "
    "Earlier and built-in metrics are kept. Keep steps and sample ids out of names."
)
_TOO_MANY_LABELS = (
    f"new slice labels are dropped, past the limit of {limits.MAX_LABELS} slice labels. "
    "Totals and earlier labels are kept. Keep steps and sample ids out of labels' names."
)
_TOO_MANY_SLICES = (
    "some slices by {label!r} are dropped, past the limit of "
    f"{limits.MAX_SLICES:,} slices in {limits.SLICE_WINDOW:,} steps, or "
    f"{limits.MAX_SLICED_VALUES:,} slices times metrics. Their observations still count, without "
    "that label. Give it fewer values, or put it on fewer metrics."
)


class LabelUse(msgspec.Struct):
    """The metrics that one label splits in a window of steps, and a hash of each of its values."""

    metrics: set[str] = set()
    values: set[int] = set()


class WindowUse(msgspec.Struct):
    """The slices of a role in one window of steps, by label. It is stored by field name.

    Attributes:
        changed: Whether it has grown since it was last stored.
    """

    main: dict[str, LabelUse] = {}
    other: dict[str, LabelUse] = {}
    changed: bool = False


def fit_metrics(
    stats: dict[str, Summary], known: set[str], main: Collection[str], warnings: set[str]
) -> dict[str, Summary]:
    """The statistics whose names have room, which join `known`. If all do, `stats` itself."""
    if stats.keys() <= known:
        return stats
    for name in stats:
        if len(known) < limits.MAX_METRICS or name in main:
            known.add(name)
    if stats.keys() <= known:
        return stats
    warnings.add(_TOO_MANY_METRICS)
    return {name: summary for name, summary in stats.items() if name in known}


def fit_slices(
    stats: dict[str, Summary],
    labels: set[str],
    window: WindowUse,
    main: Collection[str],
    warnings: set[str],
) -> dict[str, Summary]:
    """The statistics with only the slices that have room. If all do, `stats` itself.

    What is kept joins `labels` and `window`.
    """
    # Both are keyed by whether the metrics are main ones, and by label.
    metrics: defaultdict[tuple[bool, str], set[str]] = defaultdict(set)
    values: defaultdict[tuple[bool, str], set[str]] = defaultdict(set)
    for name, summary in stats.items():
        for label, parts in (summary.by or {}).items():
            metrics[name in main, label].add(name)
            values[name in main, label].update(parts)

    fitted = stats
    # Main metrics choose first, and so do labels with few values.
    for key in sorted(metrics, key=lambda key: (not key[0], len(values[key]), key)):
        is_main, label = key
        if label in labels or label in limits.USUAL_LABELS or len(labels) < limits.MAX_LABELS:
            labels.add(label)
            wanted = LabelUse(metrics[key], set(map(_hash, values[key] - {UNLABELLED})))
            use = _make_room(window, is_main, label, wanted)
            if wanted.metrics <= use.metrics and wanted.values <= use.values:
                continue
            warnings.add(_TOO_MANY_SLICES.format(label=label))
        else:
            use = LabelUse()
            warnings.add(_TOO_MANY_LABELS)
        fitted = fitted | {
            name: _keep_slices(fitted[name], label, use.values if name in use.metrics else ())
            for name in metrics[key]
        }
    return fitted


def _make_room(window: WindowUse, is_main: bool, label: str, wanted: LabelUse) -> LabelUse:
    """Add as much of `wanted` to a label's use as fits, and return that use."""
    group = window.main if is_main else window.other
    use = group.setdefault(label, LabelUse())
    new_metrics, new_values = wanted.metrics - use.metrics, wanted.values - use.values
    if not (new_metrics or new_values):
        return use
    others = [each for each in group.values() if each is not use]
    free_slices = limits.MAX_SLICES - sum(len(each.values) for each in others)
    free_sliced_values = limits.MAX_SLICED_VALUES - sum(
        len(each.metrics) * len(each.values) for each in others
    )
    most_sliced_values = max(free_sliced_values, limits.RESERVED_SLICED_VALUES)

    size_before = len(use.metrics) + len(use.values)
    most_metrics = most_sliced_values // max(1, len(use.values))
    use.metrics.update(sorted(new_metrics)[: max(0, most_metrics - len(use.metrics))])
    most_values = min(
        max(free_slices, limits.RESERVED_SLICES), most_sliced_values // len(use.metrics)
    )
    use.values.update(sorted(new_values)[: max(0, most_values - len(use.values))])
    window.changed |= len(use.metrics) + len(use.values) > size_before
    return use


def _keep_slices(summary: Summary, label: str, kept: Collection[int]) -> Summary:
    """Move the observations of a label's other slices to `UNLABELLED`, so that all add up."""
    by = dict(summary.by or {})
    parts = by.pop(label)
    named = {value: part for value, part in parts.items() if value and _hash(value) in kept}
    if named:
        rest = [part for value, part in parts.items() if value not in named]
        by[label] = named | {UNLABELLED: merge(rest)} if rest else named
    return msgspec.structs.replace(summary, by=by or None)


def _hash(value: str) -> int:
    return zlib.crc32(value.encode())

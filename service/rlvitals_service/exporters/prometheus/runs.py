"""The runs' Prometheus series, read from each stream's running totals at scrape time."""

import time
from collections.abc import Iterator

from rlvitals import catalog
from rlvitals_service.exporters.prometheus.exposition import (
    Exposition,
    Family,
    TextEncoder,
    format_labels,
)
from rlvitals_service.store import streams, totals
from rlvitals_service.store.database import Database
from rlvitals_service.store.tallies import OTHER_SLICES, SLICED_METRICS, SliceTotals, Tally
from rlvitals_service.store.totals import Totals

Labels = dict[str, str]

MAX_CUSTOM = 500
"""How many metrics outside the catalog one role may expose, so that no run can swamp a scrape."""

# A name that a sender chooses becomes the value of a label in one of these two families. As the
# name of a series, it could collide with another.
_CRITERION = catalog.Metric(
    "criterion_rejection_fraction",
    group="",
    over="tokens",
    formula="",
    meaning="The share of tokens that one criterion alone would reject.",
)
_CUSTOM = catalog.Metric(
    "custom",
    group="",
    over="observations",
    formula="",
    meaning="A metric that is not built in, named by the metric label.",
    signed=True,
)


class _MetricFamilies:
    """The gauge and the counters of one metric.

    A counter must never fall, so the steps whose sum is negative are added up in a separate one.
    """

    def __init__(self, metric: catalog.Metric, prefix: str = "") -> None:
        self._metric = metric
        name, over = f"rlvitals_{prefix}{metric.name}", metric.over

        def counter(suffix: str, text: str) -> Family:
            return Family(f"{name}_{suffix}_total", f"{name}: {text}, in all closed steps.")

        self.mean = Family(name, f"{metric.meaning} As of the latest closed step.")
        if metric.signed:
            self._positive = counter("positive_sum", "the sums that were above zero")
        else:
            self._positive = counter("sum", f"the sum over {over}")
        self._negative = counter("negative_sum", "the size of the sums that were below zero")
        self._count = counter("count", f"the number of {over} with a finite value")
        self._nonfinite = counter("nonfinite", f"the number of {over} that were NaN or infinite")
        self._outsized = counter("outsized", f"the number of {over} left out as a huge spike")
        sums = (self._positive, self._negative, self._count)
        self.all = (self.mean, *sums, self._nonfinite, self._outsized)

    def add_tally(self, samples: Exposition, labels: str, tally: Tally) -> None:
        if self._metric.source:
            return  # Sums of a derived metric would pool to a wrong number.
        self.add_sums(samples, labels, tally)
        # These are left out while zero, or they would be a large part of the scrape.
        if tally.nonfinite:
            samples.add(self._nonfinite, labels, tally.nonfinite)
        if tally.outsized:
            samples.add(self._outsized, labels, tally.outsized)

    def add_sums(self, samples: Exposition, labels: str, tally: Tally) -> None:
        samples.add(self._positive, labels, tally.positive)
        # A sender's own estimate of an unsigned metric can still be negative.
        if self._metric.signed or tally.negative:
            samples.add(self._negative, labels, tally.negative)
        samples.add(self._count, labels, tally.count)


_STEP = Family("rlvitals_step", "The latest closed step.")
_NONFINITE = Family(
    "rlvitals_nonfinite_total", "NaN and infinite observations of any metric, in all closed steps."
)
_BY_METRIC = {
    metric.name: _MetricFamilies(metric)
    for metric in (*catalog.METRICS.values(), _CRITERION, _CUSTOM)
}
# Slices have families of their own, or a sum over a metric's series would count twice.
_SLICED = {name: _MetricFamilies(catalog.METRICS[name], "slice_") for name in SLICED_METRICS}
_FAMILIES = [
    _STEP,
    _NONFINITE,
    *(family for each in (*_BY_METRIC.values(), *_SLICED.values()) for family in each.all),
]


def live_runs_text(database: Database, stale_after: float, encode: TextEncoder) -> Iterator[bytes]:
    """Every role of each run that was heard from in the last `stale_after` seconds."""
    samples = Exposition()
    with database.read() as tx:
        for run in streams.runs_heard_since(tx, time.time() - stale_after):
            for stream in streams.of_run(tx, run):
                _add_role(samples, {"run": run, "role": stream.role}, totals.load(tx, stream.id))
    return samples.text(_FAMILIES, encode)


def _add_role(samples: Exposition, labels: Labels, role_totals: Totals) -> None:
    for name, slice_labels, tally in _slice_tallies(role_totals.slices):
        _SLICED[name].add_sums(samples, format_labels(**labels, **slice_labels), tally)
    of_role = format_labels(**labels)
    if role_totals.step is not None:
        samples.add(_STEP, of_role, role_totals.step)
    samples.add(_NONFINITE, of_role, sum([t.nonfinite for t in role_totals.tallies.values()]))
    # `increase` misses a counter's first value unless it saw a zero before.
    tallies = role_totals.tallies or dict.fromkeys(catalog.HEADLINE, Tally())
    hidden = set([name for name in tallies if name not in catalog.METRICS][MAX_CUSTOM:])
    for name in dict.fromkeys([*tallies, *role_totals.latest]):
        if name in hidden:
            continue
        _, mean = role_totals.latest.get(name, (None, None))
        for families, all_labels in _families_and_labels(name, of_role):
            if name in tallies:
                families.add_tally(samples, all_labels, tallies[name])
            if mean is not None:
                samples.add(families.mean, all_labels, mean)


def _slice_tallies(slices: SliceTotals) -> Iterator[tuple[str, Labels, Tally]]:
    """Each tally of each slice, with its metric and the labels that name the slice."""
    for label, of_label in slices.labels.items():
        by_value = {value: each.metrics for value, each in of_label.slices.items()}
        for value, tallies in (by_value | {OTHER_SLICES: of_label.other}).items():
            for metric, tally in tallies.items():
                yield metric, {"label": label, "slice": value}, tally


def _families_and_labels(name: str, of_role: str) -> Iterator[tuple[_MetricFamilies, str]]:
    """Each metric's families that hold `name`, and its labels there."""
    if name in catalog.METRICS:
        yield _BY_METRIC[name], of_role
    if name.startswith(catalog.CRITERION_PREFIX):
        criterion = name.removeprefix(catalog.CRITERION_PREFIX)
        yield _BY_METRIC[_CRITERION.name], f"{format_labels(criterion=criterion)},{of_role}"
    elif name not in catalog.METRICS or name in catalog.FORMERLY_CUSTOM:
        yield _BY_METRIC[_CUSTOM.name], f"{format_labels(metric=name)},{of_role}"

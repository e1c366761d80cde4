"""The runs' Prometheus series, read from each stream's running totals at scrape time."""

import time
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample
from prometheus_client.registry import Collector

from rlvitals import catalog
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


class RunCollector(Collector):
    """Exposes every role of each run that was heard from in the last `stale_after` seconds."""

    def __init__(self, database: Database, stale_after: float) -> None:
        self._database = database
        self._stale_after = stale_after

    def collect(self) -> Iterable[Metric]:
        steps = GaugeMetricFamily("rlvitals_step", "The latest closed step.")
        nonfinite = CounterMetricFamily(
            "rlvitals_nonfinite",
            "NaN and infinite observations of any metric, in all closed steps.",
        )
        families = {
            metric.name: _MetricFamilies(metric)
            for metric in (*catalog.METRICS.values(), _CRITERION, _CUSTOM)
        }
        # Slices have families of their own, or a sum over a metric's series would count twice.
        sliced = {name: _MetricFamilies(catalog.METRICS[name], "slice_") for name in SLICED_METRICS}
        for labels, role_totals in self._live_totals():
            for name, slice_labels, tally in _slice_tallies(role_totals.slices):
                sliced[name].add_sums(labels | slice_labels, tally)
            if role_totals.step is not None:
                _add(steps, labels, role_totals.step)
            _add(
                nonfinite,
                labels,
                sum([t.nonfinite for t in role_totals.tallies.values()]),
                "_total",
            )
            # `increase` misses a counter's first value unless it saw a zero before.
            tallies = role_totals.tallies or dict.fromkeys(catalog.HEADLINE, Tally())
            hidden = set([name for name in tallies if name not in catalog.METRICS][MAX_CUSTOM:])
            for name, tally in tallies.items():
                if name not in hidden:
                    for metric, all_labels in _families_and_labels(name, labels):
                        families[metric].add_tally(all_labels, tally)
            for name, (_, mean) in role_totals.latest.items():
                if mean is not None and name not in hidden:
                    for metric, all_labels in _families_and_labels(name, labels):
                        _add(families[metric].mean, all_labels, mean)
        candidates = [
            steps,
            nonfinite,
            *(family for each in (*families.values(), *sliced.values()) for family in each.all),
        ]
        return [family for family in candidates if family.samples]

    def _live_totals(self) -> list[tuple[Labels, Totals]]:
        with self._database.read() as tx:
            heard = streams.heard_since(tx, time.time() - self._stale_after)
            return [
                ({"run": run, "role": stream.role}, totals.load(tx, stream.id))
                for run in dict.fromkeys(stream.run for stream in heard)
                for stream in streams.of_run(tx, run)
            ]


class _MetricFamilies:
    """The gauge and the counters of one metric.

    A counter must never fall, so the steps whose sum is negative are added up in a separate one.
    """

    def __init__(self, metric: catalog.Metric, prefix: str = "") -> None:
        self._metric = metric
        name, over = f"rlvitals_{prefix}{metric.name}", metric.over

        def counter(suffix: str, text: str) -> Metric:
            return CounterMetricFamily(f"{name}_{suffix}", f"{name}: {text}, in all closed steps.")

        self.mean = GaugeMetricFamily(name, f"{metric.meaning} As of the latest closed step.")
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

    def add_tally(self, labels: Labels, tally: Tally) -> None:
        if self._metric.source:
            return  # Sums of a derived metric would pool to a wrong number.
        self.add_sums(labels, tally)
        # These are left out while zero, or they would be a large part of the scrape.
        if tally.nonfinite:
            _add(self._nonfinite, labels, tally.nonfinite, "_total")
        if tally.outsized:
            _add(self._outsized, labels, tally.outsized, "_total")

    def add_sums(self, labels: Labels, tally: Tally) -> None:
        _add(self._positive, labels, tally.positive, "_total")
        # A sender's own estimate of an unsigned metric can still be negative.
        if self._metric.signed or tally.negative:
            _add(self._negative, labels, tally.negative, "_total")
        _add(self._count, labels, tally.count, "_total")


def _slice_tallies(slices: SliceTotals) -> Iterator[tuple[str, Labels, Tally]]:
    """Each tally of each slice, with its metric and the labels that name the slice."""
    for label, of_label in slices.labels.items():
        by_value = {value: each.metrics for value, each in of_label.slices.items()}
        for value, tallies in (by_value | {OTHER_SLICES: of_label.other}).items():
            for metric, tally in tallies.items():
                yield metric, {"label": label, "slice": value}, tally


def _families_and_labels(name: str, labels: Labels) -> Iterator[tuple[str, Labels]]:
    """Each metric whose families hold `name`, and its labels there."""
    if name in catalog.METRICS:
        yield name, labels
    if name.startswith(catalog.CRITERION_PREFIX):
        yield _CRITERION.name, labels | {"criterion": name.removeprefix(catalog.CRITERION_PREFIX)}
    elif name not in catalog.METRICS or name in catalog.FORMERLY_CUSTOM:
        yield _CUSTOM.name, labels | {"metric": name}


def _add(family: Metric, labels: Labels, value: float, suffix: str = "") -> None:
    family.samples.append(Sample(family.name + suffix, labels, value))

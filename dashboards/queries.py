"""The PromQL behind the dashboards.

A mean over several steps or runs divides summed counters. Averaging the gauges instead would give a
small step the weight of a large one.
"""

from collections.abc import Callable
from dataclasses import replace

from rlvitals.catalog import Metric

STREAM = "run, role"
# Backticks make a raw PromQL string. Grafana does not escape a double quote in a run's name, which
# would end an ordinary string.
RUNS = "run=~`${run:regex}`"
STREAMS = RUNS + ", role=~`${role:regex}`"
SIDECARS = "instance=~`${instance:regex}`"
EVERY_STREAM = "rlvitals_nonfinite_total"
"""The one series that every role has, even before its first step."""


def latest(name: str, by: str = STREAM) -> str:
    """A series' current value. `max` only drops `instance`, which changes with the leader."""
    return f"max by ({by}) (rlvitals_{name}{{{STREAMS}}})"


def increase(counter: str, by: str = STREAM, selector: str = STREAMS) -> str:
    """How much a counter grew just before each point."""
    return f"sum by ({by}) (increase(rlvitals_{counter}_total{{{selector}}}[$__rate_interval]))"


def pooled(metric: Metric, by: str = STREAM, selector: str = STREAMS) -> str:
    """The mean over the steps that closed just before each point."""
    return _mean(metric, lambda counter: increase(counter, by, selector))


def by_slice(metric: Metric) -> str:
    """`pooled` for each slice of the chosen label."""
    selector = STREAMS + ", label=~`${label:regex}`"
    return pooled(replace(metric, name=f"slice_{metric.name}"), f"{STREAM}, label, slice", selector)


def overall(metric: Metric) -> str:
    """The mean over every step so far of all the chosen runs, from the counters' last values."""

    def total(counter: str) -> str:
        last = f"last_over_time(rlvitals_{counter}_total{{{STREAMS}}}[$__range])"
        return f"sum(max by ({STREAM}) ({last}))"

    return _mean(metric, total)


def _mean(metric: Metric, total: Callable[[str], str]) -> str:
    """Sum divided by count, where `total` gives the query for one of the metric's counters."""
    name = metric.name
    above = total(f"{name}_positive_sum" if metric.signed else f"{name}_sum")
    below = total(f"{name}_negative_sum")
    if metric.signed:
        net = f"({above} - {below})"
    elif metric.fraction:
        net = above
    else:  # A sender's own estimate can be negative, and only then is there a second counter.
        net = f"({above} - {below} or {above})"
    return f"{net} / ({total(f'{name}_count')} > 0)"


def alerts() -> str:
    """Above zero while an alert fires, or if one came and went since the previous point."""
    by = f"{STREAM}, rule, metric, severity"
    now = latest("alerts_total", by)
    before = f"max by ({by}) (rlvitals_alerts_total{{{STREAMS}}} offset $__interval)"
    # The counter appears with its first alert, but also whenever a silent run comes back. So a new
    # counter means an alert only if the run was already live at the previous point.
    was_live = f"{EVERY_STREAM}{{{STREAMS}}} offset $__interval"
    first = f"({now} unless {before}) and on ({STREAM}) {was_live}"
    return f"{latest('alert_firing', by)} > 0 or {now} - {before} > 0 or {first}"


def firing() -> str:
    """How many rules fire on each role, with 0 for one that never had an alert."""
    each = latest("alert_firing", f"{STREAM}, rule, metric, severity")
    return f"sum by ({STREAM}) ({each}) or 0 * {latest('nonfinite_total')}"


def state() -> str:
    """A series for each run, labelled with its state and with its error, if it has one."""
    current = f"max by (run, state) (rlvitals_run_state{{{RUNS}}} == 1)"
    error = f"max by (run, error) (rlvitals_run_error_info{{{RUNS}}})"
    return f"{current} * on (run) group_left (error) {error} or on (run) {current}"


def sidecar_series(name: str) -> str:
    """One of the sidecar's own series."""
    return f"rlvitals_sidecar_{name}{{{SIDECARS}}}"


def sidecar_rate(counter: str) -> str:
    return f"rate({sidecar_series(f'{counter}_total')}[$__rate_interval])"

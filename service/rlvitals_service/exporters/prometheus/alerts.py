"""Alerts as Prometheus metrics. The counter shows a spike that began and ended between scrapes."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlvitals_service.alerts import imported, model
from rlvitals_service.store import streams
from rlvitals_service.store.database import Database

_LABELS = ["run", "role", "rule", "metric", "severity"]


class AlertCollector(Collector):
    """Exposes the alerts of each run that was heard from in the last `stale_after` seconds.

    An imported alert is history, so both of its metrics stay 0.
    """

    def __init__(self, database: Database, stale_after: float) -> None:
        self._database = database
        self._stale_after = stale_after

    def collect(self) -> Iterator[Metric]:
        with self._database.read() as tx:
            live = streams.runs_heard_since(tx, time.time() - self._stale_after)
            alerts = [alert for run in live for alert in imported.load_marked(tx, run)]
        # An alert stays counted under each severity that it has had: a counter must not fall.
        raised: Counter[tuple[str, ...]] = Counter()
        for alert in alerts:
            for severity in sorted(alert.severities):
                raised[(*_labels(alert)[:-1], severity)] += 0 if alert.imported else 1
        active = Counter(_labels(a) for a in alerts if a.state == "firing" and not a.imported)
        firing = GaugeMetricFamily("rlvitals_alert_firing", "1 while it fires.", labels=_LABELS)
        total = CounterMetricFamily("rlvitals_alerts", "Alerts raised.", labels=_LABELS)
        for labels, count in raised.items():
            firing.add_metric(labels, active[labels])
            total.add_metric(labels, count)
        yield from (firing, total)


def _labels(alert: model.Alert) -> tuple[str, ...]:
    return tuple(getattr(alert, label) for label in _LABELS)

"""How delivery is going, as Prometheus metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlvitals_service.notify import outbox
from rlvitals_service.store.database import Database


class DeliveryCollector(Collector):
    def __init__(self, database: Database, couriers: Sequence[outbox.Courier]) -> None:
        self._database = database
        self._couriers = couriers

    def collect(self) -> Iterator[Metric]:
        if not self._couriers:
            return
        with self._database.read() as tx:
            queued = outbox.pending(tx)
        labels = ["receiver"]
        deliveries = CounterMetricFamily(
            "rlvitals_sidecar_deliveries", "Notifications delivered, and re-sends.", labels=labels
        )
        failures = CounterMetricFamily(
            "rlvitals_sidecar_delivery_failures", "Failed tries to deliver.", labels=labels
        )
        pending = GaugeMetricFamily(
            "rlvitals_sidecar_outbox_pending", "Notifications still to deliver.", labels=labels
        )
        for courier in self._couriers:
            name = courier.receiver.name
            deliveries.add_metric([name], courier.deliveries)
            failures.add_metric([name], courier.failures)
            pending.add_metric([name], queued.get(name, 0))
        yield from (deliveries, failures, pending)

"""What one sidecar shows to a scrape. Each collector reads its values at scrape time."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlvitals_service.exporters.prometheus.alerts import AlertCollector
from rlvitals_service.exporters.prometheus.deliveries import DeliveryCollector
from rlvitals_service.exporters.prometheus.endings import EndingCollector
from rlvitals_service.exporters.prometheus.exposition import TextEncoder
from rlvitals_service.exporters.prometheus.health import HealthCollector
from rlvitals_service.exporters.prometheus.runs import live_runs_text
from rlvitals_service.notify.outbox import Courier
from rlvitals_service.store.database import Database
from rlvitals_service.store.lease import Lease
from rlvitals_service.store.writer import Writer
from rlvitals_service.worker import Status


class Registry:
    """A run's series are exposed until it has been silent for `stale_after` seconds."""

    def __init__(
        self,
        database: Database,
        writer: Writer,
        lease: Lease,
        couriers: Sequence[Courier],
        tasks: dict[str, Status],
        stale_after: float,
        silent_before: Callable[[], float],
    ) -> None:
        self._database, self._lease, self._stale_after = database, lease, stale_after
        about_runs = [
            EndingCollector(database, stale_after, silent_before),
            AlertCollector(database, stale_after),
        ]
        self._collectors = CollectorRegistry()
        self._collectors.register(_LeaderOnly(lease, about_runs))
        self._collectors.register(DeliveryCollector(database, couriers))
        self._collectors.register(HealthCollector(database, writer, tasks))
        ProcessCollector(registry=self._collectors)

    def text(self, encode: TextEncoder) -> Iterator[bytes]:
        """A scrape, in pieces."""
        if self._lease.is_held:
            yield from live_runs_text(self._database, self._stale_after, encode)
        yield encode(self._collectors)


class _LeaderOnly(Collector):
    """Collects only while this sidecar holds the lease.

    Several sidecars may share a database. If each exposed its runs, a sum would count them twice.
    """

    def __init__(self, lease: Lease, collectors: Sequence[Collector]) -> None:
        self._lease = lease
        self._collectors = collectors

    def collect(self) -> Iterator[Metric]:
        held = self._lease.is_held
        yield GaugeMetricFamily("rlvitals_sidecar_leader", "1 if it exports and notifies.", held)
        for collector in self._collectors if held else ():
            yield from collector.collect()

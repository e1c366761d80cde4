"""The sidecar's own metrics: its background tasks, its pushes and its backlog of steps to judge."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlvitals_service.store import log
from rlvitals_service.store.database import Database
from rlvitals_service.store.writer import Writer
from rlvitals_service.worker import Status


class HealthCollector(Collector):
    def __init__(self, database: Database, writer: Writer, tasks: Mapping[str, Status]) -> None:
        self._database = database
        self._writer = writer
        self._tasks = tasks

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "rlvitals_sidecar_task_up", "1 if a task's latest turn worked.", labels=["task"]
        )
        failures = CounterMetricFamily(
            "rlvitals_sidecar_task_failures", "A task's failed turns.", labels=["task"]
        )
        for name, status in self._tasks.items():
            up.add_metric([name], status.error is None)
            failures.add_metric([name], status.failures)
        yield from (up, failures, *self._pushes())
        yield GaugeMetricFamily(
            "rlvitals_sidecar_alert_lag_seconds",
            "The age of the oldest step that the rules have yet to judge.",
            self._alert_lag(),
        )

    def _pushes(self) -> Iterator[Metric]:
        writer = self._writer
        for name, text, value in (
            ("pushes", "Pushes stored, with heartbeats.", writer.pushes),
            ("records", "Records stored, without repeats.", writer.records),
            ("refusals", "Pushes that were not stored, unless found malformed.", writer.refusals),
            ("commits", "Tries to commit a batch of pushes.", writer.commits),
            ("commit_seconds", "The time that those tries took.", writer.commit_seconds),
        ):
            yield CounterMetricFamily(f"rlvitals_sidecar_{name}", text, value)
        yield GaugeMetricFamily(
            "rlvitals_sidecar_waiting_bytes", "Pushes not yet durable.", writer.waiting_bytes
        )

    def _alert_lag(self) -> float:
        with self._database.read() as tx:
            unread = log.read(tx, log.Follower("alerts").position(tx), 1)
        return max(0.0, time.time() - unread[0].at) if unread else 0.0

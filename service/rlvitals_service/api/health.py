"""The routes that machines poll: health and Prometheus."""

import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from rlvitals_service.api.context import Current
from rlvitals_service.api.replies import json_content, reply
from rlvitals_service.errors import UnavailableError
from rlvitals_service.exporters.prometheus.alerts import AlertCollector
from rlvitals_service.exporters.prometheus.deliveries import DeliveryCollector
from rlvitals_service.exporters.prometheus.runs import RunCollector
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import log

VERSION = version("rlvitals")

router = APIRouter()


class Health(msgspec.Struct):
    """`failing` means that pushes can't be stored, and `degraded` that another part is in trouble.

    `checks` gives "ok", or the error, for each part.
    """

    status: Literal["ok", "degraded", "failing"]
    version: str
    checks: dict[str, str]


@router.get("/healthz", responses={200: json_content(Health), 503: json_content(Health)})
def health(sidecar: Current, request: Request) -> Response:
    """503 if the database is unusable. A failing export shows here, but still gives 200."""
    errors = {"database": sidecar.writer.error}
    try:
        with sidecar.database.read() as tx:
            log.head(tx)
    except UnavailableError as error:
        errors["database"] = str(error)
    errors |= {name: status.error for name, status in sidecar.statuses.items()}
    if "read" not in request.state.rights:  # An error may name a run or a host.
        errors = {
            name: error and "Failing. The read token shows why." for name, error in errors.items()
        }
    checks = {name: error or "ok" for name, error in errors.items()}
    if errors["database"]:
        return reply(Health("failing", VERSION, checks), 503)
    return reply(Health("degraded" if any(errors.values()) else "ok", VERSION, checks))


class HealthCollector(Collector):
    """The sidecar's own metrics."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "rlvitals_sidecar_task_up", "1 if a task's latest turn worked.", labels=["task"]
        )
        failures = CounterMetricFamily(
            "rlvitals_sidecar_task_failures", "A task's failed turns.", labels=["task"]
        )
        for name, status in self._sidecar.statuses.items():
            up.add_metric([name], status.error is None)
            failures.add_metric([name], status.failures)
        yield from (up, failures, *self._pushes())
        yield GaugeMetricFamily(
            "rlvitals_sidecar_alert_lag_seconds",
            "The age of the oldest step that the rules have yet to judge.",
            self._alert_lag(),
        )

    def _pushes(self) -> Iterator[Metric]:
        writer = self._sidecar.writer
        for name, text, value in (
            ("pushes", "Pushes stored, with heartbeats.", writer.pushes),
            ("records", "Records stored, without repeats.", writer.records),
            ("refusals", "Well-formed pushes that were not stored.", writer.refusals),
            ("commits", "Tries to commit a batch of pushes.", writer.commits),
            ("commit_seconds", "The time that those tries took.", writer.commit_seconds),
        ):
            yield CounterMetricFamily(f"rlvitals_sidecar_{name}", text, value)
        yield GaugeMetricFamily(
            "rlvitals_sidecar_waiting_bytes", "Pushes not yet durable.", writer.waiting_bytes
        )

    def _alert_lag(self) -> float:
        with self._sidecar.database.read() as tx:
            unread = log.read(tx, log.Follower("alerts").position(tx), 1)
        return max(0.0, time.time() - unread[0].at) if unread else 0.0


class _LeaderOnly(Collector):
    """Of the sidecars that share a database one exposes its runs, so that none counts twice."""

    def __init__(self, sidecar: Sidecar) -> None:
        shared = (sidecar.database, sidecar.settings.stale_after)
        self._collectors = (RunCollector(*shared), AlertCollector(*shared))
        self._lease = sidecar.lease

    def collect(self) -> Iterator[Metric]:
        held = self._lease.is_held
        yield GaugeMetricFamily("rlvitals_sidecar_leader", "1 if it exports and notifies.", held)
        for collector in self._collectors if held else ():
            yield from collector.collect()


def registry(sidecar: Sidecar) -> CollectorRegistry:
    collectors = CollectorRegistry()
    collectors.register(_LeaderOnly(sidecar))
    collectors.register(DeliveryCollector(sidecar.database, sidecar.couriers))
    collectors.register(HealthCollector(sidecar))
    ProcessCollector(registry=collectors)
    return collectors


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(sidecar: Current, request: Request) -> Response:
    """Prometheus text or OpenMetrics, as the `Accept` header asks."""
    sidecar.alerter.catch_up(seconds=0.02)
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.registry), headers={"Content-Type": content_type})

"""The routes that machines poll: health and Prometheus."""

from importlib.metadata import version
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client.exposition import choose_encoder

from rlvitals_service.api.context import Current
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import json_content, long_reply, reply
from rlvitals_service.errors import UnavailableError
from rlvitals_service.exporters.prometheus.registry import Registry
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import log

VERSION = version("rlvitals")

router = APIRouter()


class Health(msgspec.Struct):
    """`failing`: the database is down, full or damaged. `degraded`: another part is in trouble.

    `checks` gives "ok", or the error, for each part.
    """

    status: Literal["ok", "degraded", "failing"]
    version: str
    checks: dict[str, str]


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", responses={200: json_content(Health), 503: json_content(Health)})
def health(sidecar: Current, request: Request) -> Response:
    """503 if the database is unusable. A failing export shows here, but still gives 200."""
    errors = {"database": sidecar.database.damage or sidecar.writer.error}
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


def registry(sidecar: Sidecar) -> Registry:
    return Registry(
        sidecar.database,
        sidecar.writer,
        sidecar.lease,
        sidecar.couriers,
        sidecar.statuses,
        sidecar.settings.stale_after,
        sidecar.silent_before,
    )


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
    dependencies=[turn("scrape")],
)
def metrics(sidecar: Current, request: Request) -> Response:
    """Prometheus text or OpenMetrics, as the `Accept` header asks."""
    sidecar.alerter.catch_up(seconds=0.02)
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return long_reply(request.app.state.registry.text(encode), content_type)

"""The route that lists runs."""

from itertools import groupby

import msgspec
from fastapi import APIRouter, Response

from rlvitals_service.api.context import Current, OptionalName, streams_of
from rlvitals_service.api.replies import reply, returns
from rlvitals_service.overview.summary import RunSummary, summarise
from rlvitals_service.store import streams

_CATCH_UP_SECONDS = 1.0

router = APIRouter()


class RunList(msgspec.Struct):
    runs: list[RunSummary]


@router.get("/v1/runs", responses=returns(RunList))
def list_runs(sidecar: Current, run: OptionalName = None) -> Response:
    """Every run, or one, with its health, roles and metrics. The latest to be heard comes first."""
    sidecar.alerter.catch_up(_CATCH_UP_SECONDS)
    with sidecar.database.read() as tx:
        found = streams.heard_since(tx) if run is None else streams_of(tx, run)
        by_run = groupby(found, key=lambda stream: stream.run)
        runs = [summarise(tx, list(each), sidecar.silent_before()) for _, each in by_run]
    return reply(RunList(sorted(runs, key=lambda each: -each.heard_at)))

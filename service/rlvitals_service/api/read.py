"""The routes that read runs and their metrics."""

import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.api.context import (
    Current,
    FirstStep,
    LastStep,
    Name,
    OptionalName,
    OptionalNatural,
    streams_of,
)
from rlvitals_service.api.replies import reply, returns
from rlvitals_service.store import points, runs, streams
from rlvitals_service.store.series import Window

router = APIRouter()


class RunList(msgspec.Struct):
    runs: list[runs.Run]


class SeriesList(msgspec.Struct):
    series: list[points.Series]


@router.get("/v1/runs", responses=returns(RunList))
def list_runs(sidecar: Current, run: OptionalName = None) -> Response:
    """Every run, or one, with its roles and their metrics. The latest to be heard comes first."""
    with sidecar.database.read() as tx:
        found = streams.heard_since(tx) if run is None else streams_of(tx, run)
        return reply(RunList(runs.describe(tx, found, time.time() - sidecar.settings.step_timeout)))


@router.get("/v1/series", responses=returns(SeriesList))
def read_series(
    sidecar: Current,
    run: Name,
    metric: Name,
    role: Name = "trainer",
    by: OptionalName = None,
    first: FirstStep = 0,
    last: LastStep = MAX_INTEGER,
    limit: Annotated[int | None, Query(alias="points", ge=1)] = None,
    attempt: OptionalNatural = None,
) -> Response:
    """One metric by step, pooled over ranks, or split by `rank` or by a slice label.

    `from` and `to` are inclusive. `points` pools neighbouring steps exactly. `attempt` reads one
    attempt, superseded or not.
    """
    with sidecar.database.read() as tx:
        stream = next((each for each in streams_of(tx, run) if each.role == role), None)
        if stream is None:
            return reply(SeriesList([]))
        window = Window(stream.id, first, last, attempt)
        return reply(SeriesList(points.read(tx, window, metric, by, limit)))

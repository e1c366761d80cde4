"""The routes that compare runs, and the launches of one run."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import Field

from rlvitals_service.api.context import NAME, Current, Name, no_such_run, streams_of
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import reply, returns
from rlvitals_service.overview import comparison, differences
from rlvitals_service.store import configs

MAX_RUNS = 100

router = APIRouter()


class RunConfig(msgspec.Struct):
    """`settings` has each value as text, in pairs of a key and a value, sorted by key."""

    settings: list[tuple[str, str]]
    tags: list[str]
    relaunches: list[differences.Relaunch]


@router.get("/v1/compare", responses=returns(comparison.RunComparison), dependencies=[turn("long")])
def compare_runs(
    sidecar: Current,
    run: Annotated[list[Annotated[str, Field(**NAME)]], Query(max_length=MAX_RUNS)],
) -> Response:
    """Which run is best so far, where each parts from the first, and how their configs differ."""
    with sidecar.database.read() as tx:
        found = comparison.compare(tx, run)
    if not found.runs:
        raise no_such_run(run[0])
    return reply(found)


@router.get("/v1/config", responses=returns(RunConfig))
def read_config(sidecar: Current, run: Name) -> Response:
    """A run's latest config and tags, and what each relaunch changed."""
    with sidecar.database.read() as tx:
        streams_of(tx, run)
        latest, history = configs.latest(tx, run), configs.history(tx, run)
    config, tags = (latest.config, latest.tags) if latest else ({}, [])
    settings = [(key, differences.as_text(config[key])) for key in sorted(config)]
    return reply(RunConfig(settings, tags, differences.relaunches(history)))

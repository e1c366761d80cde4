"""The route that says where a run's time goes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from rlvitals_service.api.context import Current, Name, OptionalName, Steps, streams_of
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import reply, returns
from rlvitals_service.store import phase_times

router = APIRouter()


@router.get("/v1/time", responses=returns(phase_times.TimeSpent), dependencies=[turn("long")])
def read_time(
    sidecar: Current,
    run: Name,
    steps: Steps,
    role: OptionalName = None,
    limit: Annotated[int, Query(alias="points", ge=1, le=10_000)] = 200,
) -> Response:
    """The seconds in each phase of a step, tokens per second, and each phase's slowest rank.

    `role` is by default the first that has timings. `points` averages neighbouring steps.
    """
    with sidecar.database.read() as tx:
        return reply(phase_times.read(tx, streams_of(tx, run), role, steps.of(0), limit))

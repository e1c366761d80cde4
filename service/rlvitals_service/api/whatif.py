"""The route that tries another rejection threshold on stored steps."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from rlvitals import whatif
from rlvitals.corrections.criteria import CRITERIA
from rlvitals_service.api.context import Current, OptionalName, Selected
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import RequestError, reply, returns
from rlvitals_service.store import detail

router = APIRouter()


@router.get("/v1/whatif", responses=returns(whatif.WhatIf), dependencies=[turn("long")])
def what_if(
    sidecar: Current,
    steps: Selected,
    criterion: OptionalName = None,
    threshold: Annotated[float | None, Query(gt=0, allow_inf_nan=False)] = None,
    rate: Annotated[float | None, Query(ge=0, le=1)] = None,
    of: whatif.Unit = "tokens",
) -> Response:
    """The shares that `threshold` would have rejected, or the threshold that gives `rate`.

    For a ratio criterion, a threshold stands for the band from its inverse up to itself.
    """
    if threshold is not None and rate is not None:
        raise RequestError(422, "rate", "give either `threshold` or `rate`, not both.")
    with sidecar.database.read() as tx:
        histograms, _ = detail.collect(tx, steps.window(tx))
    known = [name for name in histograms if name in CRITERIA]
    if not known:
        problem = "these steps have no histograms. Log the `.stats` of `rlvitals.correct`."
        raise RequestError(404, "criterion", problem)
    name = known[0] if criterion is None and len(known) == 1 else criterion
    if name is None or name not in known:
        raise RequestError(422, "criterion", f"give one of {', '.join(known)}.")
    if threshold is not None and CRITERIA[name].bound == "band" and threshold < 1:
        raise RequestError(422, "threshold", f"{name} is a ratio. Give its upper bound, from 1 up.")
    if rate is not None:
        return reply(whatif.for_rate(name, CRITERIA[name], histograms[name], rate, of))
    return reply(whatif.at_threshold(name, CRITERIA[name], histograms[name], threshold))

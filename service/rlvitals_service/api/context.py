"""What the routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request

from rlvitals import wire
from rlvitals_service.errors import RequestError
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction


async def _sidecar(request: Request) -> Sidecar:
    sidecar: Sidecar = request.app.state.sidecar
    return sidecar


Current = Annotated[Sidecar, Depends(_sidecar)]
_NAME = Query(min_length=1, max_length=wire.MAX_NAME_LENGTH, pattern=r"^[^\x00]*$")
Name = Annotated[str, _NAME]
OptionalName = Annotated[str | None, _NAME]
OptionalNatural = Annotated[int | None, Query(ge=0, le=wire.MAX_INTEGER)]
FirstStep = Annotated[int, Query(alias="from", ge=0, le=wire.MAX_INTEGER)]
LastStep = Annotated[int, Query(alias="to", ge=0, le=wire.MAX_INTEGER)]


def streams_of(tx: Transaction, run: str) -> list[streams.Stream]:
    if found := streams.of_run(tx, run):
        return found
    raise RequestError(404, "run", f"there is no run named {run!r}. /v1/runs lists the runs.")

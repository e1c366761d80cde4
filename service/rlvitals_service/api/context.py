"""What the routes share: the running sidecar, and the query parameters that select steps."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Query, Request
from pydantic import Field

from rlvitals import wire
from rlvitals_service.api.replies import RequestError
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window


async def _sidecar(request: Request) -> Sidecar:
    sidecar: Sidecar = request.app.state.sidecar
    return sidecar


Current = Annotated[Sidecar, Depends(_sidecar)]
NAME: dict[str, Any] = {
    "min_length": 1,
    "max_length": wire.MAX_NAME_LENGTH,
    "pattern": r"^[^\x00]*$",
}
Name = Annotated[str, Query(**NAME)]
OptionalName = Annotated[str | None, Query(**NAME)]
OptionalNames = Annotated[list[Annotated[str, Field(**NAME)]] | None, Query()]
OptionalNatural = Annotated[int | None, Query(ge=0, le=wire.MAX_INTEGER)]


def streams_of(tx: Transaction, run: str) -> list[streams.Stream]:
    """A run's streams, or a 404 if there is no such run."""
    if found := streams.of_run(tx, run):
        return found
    raise no_such_run(run)


def no_such_run(run: str) -> RequestError:
    cure = "`rlvitals runs` and /v1/runs list them."
    return RequestError(404, "run", f"there is no run named {run!r}. {cure}")


@dataclass
class StepRange:
    """Some steps, from the query. The bounds are inclusive."""

    first: Annotated[int, Query(alias="from", ge=0, le=wire.MAX_INTEGER)] = 0
    last: Annotated[int, Query(alias="to", ge=0, le=wire.MAX_INTEGER)] = wire.MAX_INTEGER
    attempt: OptionalNatural = None
    launch: OptionalNatural = None

    def of(self, stream: int) -> Window:
        if self.launch is not None and self.attempt is None:
            raise RequestError(
                422, "launch", "it is counted within an attempt. Give `attempt` too."
            )
        return Window(stream, self.first, self.last, self.attempt, self.launch)


Steps = Annotated[StepRange, Depends()]


@dataclass
class StepSelection:
    """Some steps of one role of a run."""

    run: Name
    steps: Steps
    role: Name = "trainer"

    def window(self, tx: Transaction) -> Window:
        """A role that has not reported yet has no steps, as no stream has the id 0."""
        ids = {stream.role: stream.id for stream in streams_of(tx, self.run)}
        return self.steps.of(ids.get(self.role, 0))


Selected = Annotated[StepSelection, Depends()]

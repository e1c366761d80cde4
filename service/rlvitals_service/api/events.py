"""Server-sent events that tell a reader what to fetch again."""

import asyncio
import time
from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from rlvitals_service.alerts import storage
from rlvitals_service.api.context import Current, OptionalName
from rlvitals_service.errors import UnavailableError
from rlvitals_service.store import log
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.database import Database

_POLL_SECONDS = 0.2
_PING_SECONDS = 3.0  # The page takes a stream that is quiet for much longer as lost.
_ARRIVALS_PER_POLL = 1000

router = APIRouter()


class _EventPoller:
    """Polls the database, so that it sees other sidecars' pushes too."""

    def __init__(self, database: Database, run: str | None) -> None:
        self._database = database
        self._run = run
        with database.read() as tx:
            self._position, self._alerts_version = log.head(tx), storage.version(tx)
            self._sample = reading.head(tx)

    def new_events(self) -> bytes:
        with self._database.read() as tx:
            spans = log.spans_after(tx, self._position)
            self._position = max(self._position, log.head(tx))
            before, self._alerts_version = self._alerts_version, storage.version(tx)
            arrivals = reading.arrivals(tx, self._sample, _ARRIVALS_PER_POLL)
        self._sample = arrivals[-1].id if arrivals else self._sample
        steps = dict.fromkeys((each.run, each.role, each.step) for each in arrivals)
        named = [("steps", span) for span in spans]
        named += [("rollouts", log.Span(run, role, step, step)) for run, role, step in steps]
        events = [_event(name, span) for name, span in named if self._run in (None, span.run)]
        return b"".join(events) + (_event("alerts", {}) if before != self._alerts_version else b"")


def _event(name: str, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode(data))


@router.get(
    "/v1/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def events(sidecar: Current, request: Request, run: OptionalName = None) -> StreamingResponse:
    """`steps` names a role and the lowest and highest step that changed.

    `rollouts` does the same for a step that gained rollouts. `alerts` has no data.
    `ping` comes first, and then whenever there has been no other event for 3 seconds.
    """
    poller = _EventPoller(sidecar.database, run)

    async def stream() -> AsyncIterator[bytes]:
        yield b"retry: 1000\n" + _event("ping", {})
        sent_at = time.monotonic()
        while not request.app.state.is_stopping():
            await asyncio.sleep(_POLL_SECONDS)
            try:
                new_events = await asyncio.to_thread(poller.new_events)
            except UnavailableError:
                continue
            if new_events or time.monotonic() > sent_at + _PING_SECONDS:
                sent_at = time.monotonic()
                yield new_events or _event("ping", {})

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # The second is for nginx.
    return StreamingResponse(stream(), headers=headers, media_type="text/event-stream")

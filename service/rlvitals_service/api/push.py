"""The route that senders push to."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from rlvitals import wire
from rlvitals_service.api.bodies import BodyReader
from rlvitals_service.api.replies import RequestError, refusal, reply, storing
from rlvitals_service.errors import UnavailableError
from rlvitals_service.intake import parse
from rlvitals_service.sidecar import Sidecar

_SMALL_BYTES = 128 * 1024  # Parsing a larger body would hold up the event loop.
_MAX_HELD_BYTES = 48 * 2**20  # Of all bodies in memory. Beyond it, large ones are refused.
_MAX_HEARTBEAT_SECONDS = 10.0

PATH = "/v1/push"
OPERATION = storing(
    "push", "Store records, whole or not at all. 200 means that they are durable.", wire.Push
)


class PushEndpoint:
    """Serves `POST /v1/push` under a cap on memory, and passes every other request on to `app`.

    It is ASGI middleware rather than a FastAPI route, because it must see a body while it arrives,
    and because every rank calls it at every step, where FastAPI's own work would add up.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._sidecar = sidecar
        self._large_push_lock = asyncio.Lock()
        self._bodies = BodyReader("pushes", parse.too_large, _MAX_HELD_BYTES, _SMALL_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") != PATH:
            return await self._app(scope, receive, send)
        try:
            if scope["method"] != "POST":
                raise RequestError(405, "method", "send a push with POST.")
            answer = reply(await self._bodies.receive_and(self._store, scope, receive))
        except (RequestError, wire.PushError, UnavailableError) as error:
            answer = refusal(error)
        return await answer(scope, receive, send)

    async def _store(self, body: bytes) -> wire.Reply:
        writer, settings = self._sidecar.writer, self._sidecar.settings
        if len(body) > _SMALL_BYTES or parse.is_compressed(body):
            # Decoded, it may take many times its size, so only one is in that state at a time.
            async with self._large_push_lock:
                checked = await asyncio.to_thread(parse.parse_push, body)
                push, answer = await writer.store(checked)
        else:
            push, answer = await writer.store(body)
        if push.error:
            self._sidecar.liveness.wake()
        elif not push.records and not push.closed:
            # Ask for heartbeats often enough that a few can be lost before any timeout.
            shortest = min(settings.step_timeout, settings.stale_after)
            answer.heartbeat_seconds = min(_MAX_HEARTBEAT_SECONDS, shortest / 4)
        return answer

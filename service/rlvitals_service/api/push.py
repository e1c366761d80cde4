"""The route that senders push to."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from rlvitals import wire
from rlvitals_service.api.replies import json_content, refusal, reply, returns
from rlvitals_service.errors import RequestError, UnavailableError
from rlvitals_service.intake import parse
from rlvitals_service.sidecar import Sidecar

_SMALL_BYTES = 128 * 1024  # Anything larger would hold up the event loop.
_MAX_RECEIVING_BYTES = 48 * 2**20
_STALL_SECONDS = 60.0
_MAX_HEARTBEAT_SECONDS = 10.0

PATH = "/v1/push"
OPERATION: dict[str, Any] = {
    "summary": "Push",
    "description": "Store records, whole or not at all. 200 means that they are durable.",
    "operationId": "push",
    "requestBody": json_content(wire.Push) | {"required": True},
    "responses": {
        str(code): {"description": "Stored."} | body for code, body in returns(wire.Reply).items()
    },
}


class Intake:
    """Takes pushes under a cap on memory: large ones are decoded and stored one at a time.

    It is ASGI middleware, because FastAPI's routing would be a good part of a push's time.
    """

    def __init__(self, app: ASGIApp, sidecar: Sidecar) -> None:
        self._app = app
        self._sidecar = sidecar
        self._large = asyncio.Lock()
        self._receiving = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") != PATH:
            return await self._app(scope, receive, send)
        try:
            if scope["method"] != "POST":
                raise RequestError(405, "method", "send a push with POST.")
            answer = reply(await self._take(receive))
        except (RequestError, UnavailableError) as error:
            answer = refusal(error)
        return await answer(scope, receive, send)

    async def _take(self, receive: Receive) -> wire.Reply:
        chunks, size = [], 0
        try:
            more = True
            while more:
                message = await (asyncio.wait_for(receive(), _STALL_SECONDS) if size else receive())
                if message["type"] == "http.disconnect":
                    raise RequestError(400, "body", "the connection closed. Send it again.")
                chunks.append(chunk := message.get("body", b""))
                more = message.get("more_body", False)
                size += len(chunk)
                self._receiving += len(chunk)
                if size > wire.MAX_BODY_BYTES:
                    raise parse.too_large()
                if size > _SMALL_BYTES and self._receiving > _MAX_RECEIVING_BYTES:
                    raise UnavailableError("Too many large pushes are arriving at once.")
            chunks = [b"".join(chunks)]
            return await self._store(chunks[0])
        except asyncio.TimeoutError:  # A dead sender must not keep its share of the allowance.
            raise UnavailableError("The body stopped arriving part-way.") from None
        finally:
            self._receiving -= size

    async def _store(self, body: bytes) -> wire.Reply:
        writer, settings = self._sidecar.writer, self._sidecar.settings
        if len(body) > _SMALL_BYTES or parse.is_compressed(body):
            async with self._large:
                prepared = await asyncio.to_thread(parse.prepare, body)
                answer = await writer.store(prepared)
        else:
            answer = await writer.store(prepared := parse.prepare(body))
        if not prepared.push.records and not prepared.push.closed:
            shortest = min(settings.step_timeout, settings.stale_after)
            answer.heartbeat_seconds = min(_MAX_HEARTBEAT_SECONDS, shortest / 4)
        return answer

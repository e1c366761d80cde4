"""The route that senders push to."""

import asyncio

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from rlvitals import wire
from rlvitals_service.api.replies import json_content, reply, returns
from rlvitals_service.errors import RequestError, UnavailableError
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import parse

_SMALL_BYTES = 128 * 1024  # Anything larger would hold up the event loop.
_MAX_RECEIVING_BYTES = 48 * 2**20
_MAX_HEARTBEAT_SECONDS = 10.0

router = APIRouter()


class Intake:
    """Takes pushes under a cap on memory: large ones are decoded and stored one at a time."""

    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._large = asyncio.Lock()
        self._receiving = 0

    async def take(self, request: Request) -> wire.Reply:
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                self._receiving += len(chunk)
                if size > wire.MAX_BODY_BYTES:
                    raise parse.too_large()
                if size > _SMALL_BYTES and self._receiving > _MAX_RECEIVING_BYTES:
                    raise UnavailableError("Too many large pushes are arriving at once.")
            chunks = [b"".join(chunks)]
            return await self._store(chunks[0])
        except ClientDisconnect:
            raise RequestError(400, "body", "the connection closed. Send it again.") from None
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


@router.post(
    "/v1/push",
    responses=returns(wire.Reply),
    openapi_extra={"requestBody": json_content(wire.Push) | {"required": True}},
)
@router.post("/v1/push/", include_in_schema=False)
async def push(request: Request) -> Response:
    """Store records, whole or not at all. 200 means that they are durable."""
    return reply(await request.app.state.intake.take(request))

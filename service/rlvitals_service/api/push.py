"""The route that senders push to."""

import asyncio

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from rlvitals import wire
from rlvitals_service.api.replies import json_content, reply, returns
from rlvitals_service.errors import RequestError
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import parse

_PARSE_INLINE_BYTES = 256 * 1024  # Anything larger would hold up the event loop.
_MAX_HEARTBEAT_SECONDS = 10.0

router = APIRouter()


@router.post(
    "/v1/push",
    responses=returns(wire.Reply),
    openapi_extra={"requestBody": json_content(wire.Push) | {"required": True}},
)
async def push(request: Request) -> Response:
    """Store records, whole or not at all. 200 means that they are durable."""
    sidecar: Sidecar = request.app.state.sidecar
    body = await _body(request)
    if len(body) > _PARSE_INLINE_BYTES or parse.is_compressed(body):
        prepared = await asyncio.to_thread(parse.prepare, body)
    else:
        prepared = parse.prepare(body)
    answer = await sidecar.writer.store(prepared)
    if not prepared.push.records and not prepared.push.closed:
        shortest = min(sidecar.settings.step_timeout, sidecar.settings.stale_after)
        answer.heartbeat_seconds = min(_MAX_HEARTBEAT_SECONDS, shortest / 4)
    return reply(answer)


async def _body(request: Request) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > wire.MAX_BODY_BYTES:
                raise parse.too_large()
            chunks.append(chunk)
    except ClientDisconnect:
        raise RequestError(400, "body", "the connection closed part-way. Send it again.") from None
    return b"".join(chunks)

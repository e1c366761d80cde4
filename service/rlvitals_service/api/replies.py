"""JSON replies, errors, and their description in OpenAPI."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, closing
from itertools import chain, islice
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.concurrency import iterate_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Send

from rlvitals import wire
from rlvitals_service.errors import StorageError, UnavailableError
from rlvitals_service.intake.parse import MalformedPushError, PushTooLargeError
from rlvitals_service.spill import spilled

_REFERENCE = "#/components/schemas/{name}"
_RETRY_AFTER = {"Retry-After": "2"}
# A browser asks for the token itself, and then sends it for the page and its event stream.
CHALLENGE = {"WWW-Authenticate": 'Basic realm="rlvitals", charset="UTF-8"'}

_PUSH_ERROR_STATUSES = {MalformedPushError: 400, PushTooLargeError: 413}  # The others are 422.

# FastAPI describes only pydantic types, so the msgspec ones are collected for `install` to add.
_openapi_types: list[Any] = []


class RequestError(Exception):
    """A request is at fault, and is refused with `status`. `field` names the faulty part."""

    def __init__(self, status: int, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.status = status
        self.field = field


class Problem(msgspec.Struct, omit_defaults=True):
    """What went wrong and what to do. `field` is the path to the fault in the request."""

    error: str
    field: str | None = None


def reply(body: Any, status: int = 200, headers: Any = None) -> Response:
    """Strict JSON: NaN and infinity become null."""
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class StreamedReply(StreamingResponse):
    """It closes its pieces however it ends, which frees their temporary file.

    When a client leaves, Starlette leaves that to the garbage collector, which may take hours.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        media_type: str | None = None,
    ) -> None:
        super().__init__(pieces, headers=headers, media_type=media_type)
        self._pieces = pieces

    async def stream_response(self, send: Send) -> None:
        async with aclosing(self._pieces):
            await super().stream_response(send)


def long_reply(pieces: Iterable[bytes], content_type: str = "application/json") -> Response:
    """A reply of any size. It is all made now, so that a failure still gets its own status.

    It then waits in a temporary file, so a client that reads slowly holds no memory.
    """
    headers, rest = {"Content-Type": content_type}, spilled(pieces)
    start = list(islice(rest, 2))
    if len(start) < 2:
        return Response(b"".join(start), headers=headers)

    async def sent() -> AsyncGenerator[bytes, None]:
        with closing(rest):
            async for piece in iterate_in_threadpool(chain(start, rest)):
                yield piece

    return StreamedReply(sent(), headers)


def refusal(error: RequestError | wire.PushError | UnavailableError) -> Response:
    """The reply to a request that failed. This is where the lower layers' errors get a status."""
    if isinstance(error, UnavailableError):
        problem = str(error) if isinstance(error, StorageError) else f"{error} Try again shortly."
        return reply(Problem(problem), 503, _RETRY_AFTER)
    if isinstance(error, wire.PushError):
        return reply(Problem(str(error), error.field), _PUSH_ERROR_STATUSES.get(type(error), 422))
    headers = CHALLENGE if error.status == 401 else None
    return reply(Problem(str(error), error.field), error.status, headers)


def json_content(kind: Any) -> dict[str, Any]:
    """Describe a body of a msgspec type in OpenAPI."""
    _openapi_types.append(kind)
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return {"content": {"application/json": {"schema": schema}}}


def returns(kind: Any) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {
        200: json_content(kind),
        "4XX": json_content(Problem) | {"description": "The request is at fault."},
        503: json_content(Problem) | {"description": "Try again after `Retry-After` seconds."},
    }


def storing(name: str, description: str, body: Any) -> dict[str, Any]:
    """The OpenAPI operation of a route that senders post to, which FastAPI does not serve."""
    responses = returns(wire.Reply).items()
    return {
        "summary": name.replace("_", " ").title(),
        "description": description,
        "operationId": name,
        "requestBody": json_content(body) | {"required": True},
        "responses": {str(code): {"description": "Stored."} | each for code, each in responses},
    }


def install(app: FastAPI, other_paths: dict[str, Any]) -> None:
    """Answer every failure with a `Problem`, and add the msgspec types to the OpenAPI document."""

    @app.exception_handler(RequestError)
    @app.exception_handler(UnavailableError)
    async def refuse(_request: Request, error: RequestError | UnavailableError) -> Response:
        return refusal(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(_request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        where, *path = map(str, first["loc"])
        field, problem = ".".join(path) or where, first["msg"].rstrip(".")
        if first["type"] == "missing" and where == "query":
            problem = f"add ?{field}= to the URL"
        return reply(Problem(f"{field}: {problem}.", field), 422)

    @app.exception_handler(HTTPException)
    async def refuse_route(_request: Request, error: HTTPException) -> Response:
        problem = Problem(f"{error.detail}. /docs lists the routes and their methods.")
        return reply(problem, error.status_code, error.headers)

    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        paths = document["paths"]
        document["paths"] = {
            p: other_paths.get(p, {}) | paths.get(p, {}) for p in other_paths | paths
        }
        _, schemas = msgspec.json.schema_components(_openapi_types, ref_template=_REFERENCE)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

"""JSON replies, errors, and their description in OpenAPI."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rlvitals_service.errors import RequestError, UnavailableError

_REFERENCE = "#/components/schemas/{name}"
_RETRY_AFTER = {"Retry-After": "2"}

_described: list[Any] = []


class Problem(msgspec.Struct, omit_defaults=True):
    """What went wrong and what to do. `field` is the path to the fault in the request."""

    error: str
    field: str | None = None


def reply(body: Any, status: int = 200, headers: Any = None) -> Response:
    """Strict JSON: NaN and infinity become null."""
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def json_content(kind: Any) -> dict[str, Any]:
    """Describe a body of a msgspec type in OpenAPI."""
    _described.append(kind)
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return {"content": {"application/json": {"schema": schema}}}


def returns(kind: Any) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {
        200: json_content(kind),
        "4XX": json_content(Problem) | {"description": "The request is at fault."},
        503: json_content(Problem) | {"description": "Try again after `Retry-After` seconds."},
    }


def install(app: FastAPI) -> None:
    """Answer every failure with a `Problem`, and add the msgspec types to the OpenAPI document."""

    @app.exception_handler(RequestError)
    async def refuse(_request: Request, error: RequestError) -> Response:
        return reply(Problem(str(error), error.field), error.status)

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

    @app.exception_handler(UnavailableError)
    async def postpone(_request: Request, error: UnavailableError) -> Response:
        return reply(Problem(f"{error} Try again shortly."), 503, _RETRY_AFTER)

    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        _, schemas = msgspec.json.schema_components(_described, ref_template=_REFERENCE)
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

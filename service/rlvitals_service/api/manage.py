"""The routes that take a whole run out: exporting and deleting."""

import logging
from collections.abc import AsyncGenerator, Generator
from contextlib import closing
from itertools import chain
from typing import Literal
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from rlvitals_service.api.context import Current, Name, OptionalName, Steps, no_such_run, streams_of
from rlvitals_service.api.priority import queue, turn
from rlvitals_service.api.replies import RequestError, StreamedReply, reply, returns
from rlvitals_service.errors import UnavailableError
from rlvitals_service.exporters import files
from rlvitals_service.store import streams

_MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}

router = APIRouter()
logger = logging.getLogger(__name__)


class _Download(StreamedReply):
    """Its status is long sent when a page fails, so it breaks off without the end of its body."""

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except (RequestError, UnavailableError) as error:
            logger.warning("An export broke off: %s", error)


class Deleted(msgspec.Struct):
    deleted: str


@router.get(
    "/v1/export",
    response_class=StreamingResponse,
    responses=returns(None) | {200: {"content": {kind: {} for kind in _MEDIA_TYPES.values()}}},
    dependencies=[turn("long")],
)
def export(
    sidecar: Current,
    request: Request,
    run: Name,
    steps: Steps,
    role: OptionalName = None,
    format: Literal["csv", "jsonl"] = "csv",
) -> StreamingResponse:
    """`csv` has a row per step and metric, pooled. `jsonl` has every record, as pushes."""
    with sidecar.database.read() as tx:
        chosen = [stream for stream in streams_of(tx, run) if role in (None, stream.role)]
    if not chosen:
        raise RequestError(404, "role", f"{run!r} has no role {role!r}. Leave it out to get all.")

    def pages() -> Generator[files.Page, None, None]:
        write = files.csv_rows if format == "csv" else files.pushes
        for stream in chosen:
            for page in write(sidecar.database, stream, steps.of(stream.id)):
                # A deleted run loses its rows bit by bit, so a page is whole only if the run is
                # still there after it was read.
                with sidecar.database.read() as tx:
                    if streams.get(tx, stream.id) is None:
                        raise RequestError(404, "run", f"{run!r} was deleted during its export.")
                yield page

    async def pieces(page: files.Page | None) -> AsyncGenerator[bytes, None]:
        with closing(rest):
            while page is not None:
                for piece in page:
                    yield piece
                async with queue(request, "long"):  # Other reads get their turns between pages.
                    page = await run_in_threadpool(next, rest, None)

    rest = pages()
    # The first page is read before the reply begins, so that a failure there gets its own status.
    start = chain([files.csv_header() if format == "csv" else b""], next(rest))
    name = quote(f"{run}.{format}", safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return _Download(pieces(start), headers=headers, media_type=_MEDIA_TYPES[format])


@router.delete("/v1/runs", responses=returns(Deleted))
def delete_run(sidecar: Current, run: Name) -> Response:
    """Delete a run and its alerts for good. A later push of values starts it afresh."""
    if not sidecar.space.delete(run):
        raise no_such_run(run)
    return reply(Deleted(run))

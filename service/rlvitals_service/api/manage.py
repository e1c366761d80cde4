"""The routes that take a whole run out: exporting and deleting."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from rlvitals_service.api.context import Current, Name, OptionalName, Steps, streams_of
from rlvitals_service.api.replies import RequestError, reply, returns
from rlvitals_service.exporters import files
from rlvitals_service.store import deleting

_MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/x-ndjson"}

router = APIRouter()


class Deleted(msgspec.Struct):
    deleted: str


@router.get(
    "/v1/export",
    response_class=StreamingResponse,
    responses=returns(None) | {200: {"content": {kind: {} for kind in _MEDIA_TYPES.values()}}},
)
def export(
    sidecar: Current,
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

    def pages() -> Iterator[bytes]:
        if format == "csv":
            yield files.csv_header()
        write = files.csv_rows if format == "csv" else files.pushes
        for stream in chosen:
            yield from write(sidecar.database, stream, steps.of(stream.id))

    name = quote(f"{run}.{format}", safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return StreamingResponse(pages(), headers=headers, media_type=_MEDIA_TYPES[format])


@router.delete("/v1/runs", responses=returns(Deleted))
def delete_run(sidecar: Current, run: Name) -> Response:
    """Delete a run and its alerts for good. A later push starts a new run of that name."""
    with sidecar.database.write() as tx:
        streams_of(tx, run)
        deleting.delete(tx, run)
    return reply(Deleted(run))

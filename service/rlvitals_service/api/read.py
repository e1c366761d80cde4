"""The routes that read a run's metrics."""

from collections.abc import Iterator
from typing import Annotated, Literal
from urllib.parse import urlencode

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response

from rlvitals import catalog, wire
from rlvitals.corrections.criteria import CRITERIA
from rlvitals_service import json_pieces
from rlvitals_service.alerts.rules import worse_direction
from rlvitals_service.api.context import Current, Name, OptionalName, Selected, streams_of
from rlvitals_service.api.priority import turn, wait_turn
from rlvitals_service.api.replies import RequestError, long_reply, reply, returns
from rlvitals_service.store import detail, metric_names, points, reach, streams

router = APIRouter()

_MAX_SMOOTHING = 1000


class SeriesList(msgspec.Struct, omit_defaults=True):
    """`pooled` is false if the metric came as someone else's averages, without counts.

    If the role lacks the metric and another role has it, `hint` says which.
    `reported` spans all of the role's steps. `rolled_back` spans those that were asked for, that a
    rollback took away, and that the run has not reached again.
    """

    series: list[points.Series]
    pooled: bool
    hint: str | None = None
    reported: reach.StepSpan | None = None
    rolled_back: reach.StepSpan | None = None


class Described(msgspec.Struct):
    """A built-in metric. `fraction` says that its mean is a share of what it is `over`.

    A `derived` one is worked out after pooling, so an average of its values is another number.
    `worse` is the way in which the built-in rules fear that it moves, if there is just one.
    """

    name: str
    group: str
    over: str
    formula: str
    meaning: str
    fraction: bool
    derived: bool
    worse: Literal["higher", "lower"] | None


class Catalog(msgspec.Struct):
    metrics: list[Described]


@router.get("/v1/catalog", responses=returns(Catalog))
def read_catalog() -> Response:
    """What each built-in metric means, including each criterion's rate."""
    names = [*catalog.METRICS, *(catalog.CRITERION_PREFIX + name for name in CRITERIA)]
    found = filter(None, map(catalog.describe, names))
    metrics = [
        vars(each) | {"derived": each in catalog.DERIVED, "worse": worse_direction(each.name)}
        for each in found
    ]
    return reply(Catalog(msgspec.convert(metrics, list[Described])))


async def _series_turn(request: Request) -> None:
    """Only a series that is neither split nor of one attempt is read from blocks."""
    is_long = "by" in request.query_params or "attempt" in request.query_params
    await wait_turn(request, "long" if is_long else "short")


@router.get("/v1/series", responses=returns(SeriesList), dependencies=[Depends(_series_turn)])
def read_series(
    sidecar: Current,
    steps: Selected,
    metric: Name,
    by: OptionalName = None,
    limit: Annotated[int | None, Query(alias="points", ge=1)] = None,
    bucket: Annotated[int | None, Query(ge=1, le=wire.MAX_INTEGER)] = None,
    smooth: Annotated[int | None, Query(ge=1, le=_MAX_SMOOTHING)] = None,
) -> Response:
    """One metric by step, pooled over ranks, or split by `rank` or by a slice label.

    `from` and `to` are inclusive. `points` pools neighbouring steps exactly, and `bucket` pools
    them by step number, alike for every run. `smooth` adds the mean of that many steps to each
    point. `attempt` reads one attempt, superseded or not.
    """
    if limit and bucket:
        raise RequestError(400, "bucket", "`points` and `bucket` both pool steps. Give only one.")
    with sidecar.database.read() as tx:
        window = steps.window(tx)
        stream = streams.get(tx, window.stream)
        pooled = stream is None or metric not in metric_names.unpooled(stream)
        found = points.read_lazily(tx, window, metric, by, limit, bucket=bucket, smooth=smooth)
        hint = None if found else _role_hint(streams_of(tx, steps.run), steps.role, metric)
        reported = reach.reported(tx, window)
        rolled_back = reach.rolled_back(tx, window, reported)
    outline = SeriesList(json_pieces.HOLE, pooled, hint, reported, rolled_back)
    return long_reply(json_pieces.filled(outline, map(_series_json, found)))


def _series_json(series: points.LazySeries) -> Iterator[bytes]:
    outline, batches = series.outline()
    outline.points = json_pieces.HOLE
    return json_pieces.filled(outline, json_pieces.contents(batches))


def _role_hint(of_run: list[streams.Stream], role: str, metric: str) -> str | None:
    roles = [each.role for each in of_run if metric in metric_names.readable(each)]
    if not roles or role in roles:
        return None
    choices = " or ".join(urlencode({"role": each}) for each in roles)
    return f"The role {role!r} has no metric {metric!r}, but another does. Ask with {choices}."


@router.get("/v1/detail", responses=returns(detail.Detail), dependencies=[turn("long")])
def read_detail(sidecar: Current, steps: Selected) -> Response:
    """Each rejection criterion's histogram over some steps, and their worst sequences."""
    with sidecar.database.read() as tx:
        return reply(detail.read(tx, steps.window(tx)))

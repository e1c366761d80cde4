"""The routes that list runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response

from rlvitals import wire
from rlvitals_service import json_pieces
from rlvitals_service.api.context import (
    Current,
    OptionalNames,
    OptionalNatural,
    no_such_run,
)
from rlvitals_service.api.priority import wait_turn
from rlvitals_service.api.replies import RequestError, long_reply, reply, returns
from rlvitals_service.overview import latest
from rlvitals_service.overview.query import ConditionError, RunQuery, needs_attention
from rlvitals_service.overview.summary import RunSummary, summarise
from rlvitals_service.overview.verdict import Health
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import streams

_CATCH_UP_SECONDS = 1.0

router = APIRouter()

_Texts = Annotated[list[str] | None, Query(max_length=100)]


class RunList(msgspec.Struct, omit_defaults=True):
    """All but `runs` come only in reply to a query.

    Attributes:
        total: How many runs match, on all pages.
        counts: How many of each health would match without the parameter `health`.
        attention: How many of all the runs are in trouble that is not over or acknowledged.
        columns: The full names of the columns, in order.
        notes: Sentences on the names in the query that no run has.
    """

    runs: list[RunSummary]
    total: int | None = None
    counts: dict[str, int] | None = None
    attention: int | None = None
    columns: list[str] | None = None
    notes: list[str] | None = None


class ColumnList(msgspec.Struct):
    """`varying` has the config columns whose value is not the same in all runs that have them."""

    metrics: list[str]
    config: list[str]
    varying: list[str]
    tags: list[str]


@dataclass
class RunFilter:
    """Which runs to list, in what order, and with which columns."""

    search: Annotated[str, Query(max_length=2000)] = ""
    health: Annotated[list[Health] | None, Query()] = None
    tag: _Texts = None
    where: _Texts = None
    sort: Annotated[str | None, Query(min_length=1, max_length=2000)] = None
    column: _Texts = None
    limit: OptionalNatural = None
    offset: Annotated[int, Query(ge=0, le=wire.MAX_INTEGER)] = 0
    brief: bool = False


async def _list_turn(request: Request) -> None:
    """Only a list of every run is costly."""
    if "limit" not in request.query_params and "run" not in request.query_params:
        await wait_turn(request, "short")


@router.get("/v1/runs", responses=returns(RunList), dependencies=[Depends(_list_turn)])
def list_runs(
    sidecar: Current, wanted: Annotated[RunFilter, Depends()], run: OptionalNames = None
) -> Response:
    """Runs, with their health, config, latest values, roles and metrics.

    The latest to be heard comes first, unless `sort` names a column. `sort=health` puts trouble
    first. With `brief`, `config` holds only the keys that are columns. `run` may be repeated,
    and it is an error only if none of them exists.
    """
    sidecar.alerter.catch_up(_CATCH_UP_SECONDS)
    if run and wanted == RunFilter():
        return reply(RunList(_named_runs(sidecar, run)))
    try:
        outline, page = _query(sidecar, wanted, run)
    except ConditionError as error:
        raise RequestError(422, "where", str(error)) from None
    shown = _summaries(sidecar, page, outline.columns or [], wanted.brief)
    parts = ([msgspec.json.encode(run)] for run in shown)
    return long_reply(
        json_pieces.filled(RunList(outline.runs) if wanted == RunFilter() else outline, parts)
    )


def _named_runs(sidecar: Sidecar, names: list[str]) -> list[RunSummary]:
    """In the order given. It needs no index, so it takes no longer among many runs."""
    with sidecar.database.read() as tx:
        existing = filter(None, (streams.of_run(tx, name) for name in dict.fromkeys(names)))
        runs = [summarise(tx, each, sidecar.silent_before()) for each in existing]
    if not runs:
        raise no_such_run(names[0])
    return [_with_own_columns(run) for run in runs]


def _with_own_columns(run: RunSummary) -> RunSummary:
    columns = latest.default_columns(run.latest, Counter(latest.scores(run.latest)))
    return _narrowed(run, columns, brief=False)


def _query(
    sidecar: Sidecar, wanted: RunFilter, names: list[str] | None
) -> tuple[RunList, list[str]]:
    """The reply with a hole for its runs, and their names."""
    with sidecar.run_index.current() as runs:
        if names and not any(name in runs.by_name for name in names):
            raise no_such_run(names[0])
        query = RunQuery(runs)
        found = query.select(wanted.search, wanted.where or (), wanted.tag or ())
        found = [each for each in found if not names or each.run in names]
        counts: dict[str, int] = dict(Counter(each.health for each in found))
        if wanted.health:
            found = [each for each in found if each.health in wanted.health]
        page = query.sort(found, wanted.sort)[wanted.offset :][: wanted.limit]
        columns = latest.default_columns(runs.metrics, runs.scores)
        if wanted.column is not None:
            named = dict.fromkeys(map(query.column, filter(None, wanted.column)))
            columns = [each for each in named if each not in latest.FIELDS]  # Every run has those.
        attention = sum(map(needs_attention, runs.by_name.values()))
    outline = RunList(json_pieces.HOLE, len(found), counts, attention, columns, query.notes)
    return outline, [each.run for each in page]


def _summaries(
    sidecar: Sidecar, names: list[str], columns: list[str], brief: bool
) -> Iterator[RunSummary]:
    with sidecar.database.read() as tx:
        silent_before = sidecar.silent_before()
        for undeleted in filter(None, (streams.of_run(tx, name) for name in names)):
            yield _narrowed(summarise(tx, undeleted, silent_before), columns, brief)


def _narrowed(run: RunSummary, columns: list[str], brief: bool) -> RunSummary:
    run.latest = {name: run.latest[name] for name in columns if name in run.latest}
    if brief:
        prefix = latest.CONFIG_PREFIX
        run.config = {key: value for key, value in run.config.items() if prefix + key in columns}
    return run


@router.get("/v1/runs/columns", responses=returns(ColumnList))
def list_columns(sidecar: Current) -> Response:
    """The metrics, config keys and tags that any run has, as `/v1/runs` names them."""
    values: defaultdict[str, set[object]] = defaultdict(set)
    with sidecar.run_index.current() as runs:
        metrics, tags, known = sorted(runs.metrics), sorted(runs.tags), list(runs.by_name.values())
    for run in known:
        for key, value in run.config.items():
            values[key].add(value)
    config = {latest.CONFIG_PREFIX + key: len(values[key]) for key in sorted(values)}
    varying = [name for name, count in config.items() if count > 1]
    return reply(ColumnList(metrics, list(config), varying, tags))

"""`rlvitals runs`: the list of runs in the terminal."""

import json
import sys
import time
from enum import Enum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.alerts import phrases
from rlvitals_service.cli.options import AsJson, Token, Url, print_json
from rlvitals_service.cli.runs import HEALTH_COLOURS, health_of, ranks

_UNWRAPPED_WIDTH = 100_000
_DEFAULT_COLUMNS = 2  # As many as fit in 80 characters.

Json = dict[str, Any]


class HealthChoice(str, Enum):
    critical = "critical"
    warning = "warning"
    unknown = "unknown"
    healthy = "healthy"
    finished = "finished"


def runs(
    search: Annotated[
        list[str] | None, typer.Argument(help="Words from a run's name, tags or settings.")
    ] = None,
    health: Annotated[list[HealthChoice] | None, typer.Option(help="Any of these.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="All of these.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(help="Such as 'reward>0.5' or 'config.seed=2'.")
    ] = None,
    sort: Annotated[
        str | None, typer.Option(help="A column. '-reward' puts the highest first.")
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option("--column", "-c", help="A metric or a setting to show.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=0)] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List the runs, with those in trouble first."""
    query = {
        "search": " ".join(search) if search else None,
        "health": [each.value for each in health] if health else None,
        "tag": tag or None,
        "where": where or None,
        "sort": sort,
        "column": column or None,
        "limit": limit,
    }
    has_options = any(value is not None for value in query.values())
    if not as_json:
        query |= {"sort": sort or "health", "brief": True}
    client = SidecarConnection(url, token)
    found = client.get("/v1/runs", **query)
    if has_options and "total" not in found:
        raise SetupError("This sidecar is too old to filter or sort runs. Upgrade it.")
    for note in found.get("notes", ()):
        print(plain(note), file=sys.stderr)
    if as_json:
        return print_json(found)
    if not found["runs"] and not found.get("total"):
        hint = "No runs yet. Add an rlvitals.Reporter to a trainer, or try `rlvitals demo`."
        return print("No run matches." if has_options else hint)
    columns = found.get("columns", [])[: None if column else _DEFAULT_COLUMNS]
    if sort and not column and sort.removeprefix("-") not in columns:  # Show what it is sorted by.
        found = client.get("/v1/runs", **query | {"column": [sort.removeprefix("-"), *columns]})
        columns = found["columns"]
    return _print(found, columns)


def _print(found: Json, columns: list[str]) -> None:
    headings = [plain(name.removeprefix("config.")) for name in columns]
    table = Table(box=None, pad_edge=False)
    for heading in ("Run", "Health", "Step", "Ranks", *headings, "Last heard"):
        table.add_column(Text(heading), overflow="fold")
    for run in found["runs"]:
        health = health_of(run)
        heard = f"{phrases.duration(max(1, time.time() - run['heard_at']))} ago"
        table.add_row(
            Text(plain(run["run"])),
            Text(health, HEALTH_COLOURS[health]),
            "" if run["step"] is None else str(run["step"]),
            "" if run.get("imported") else ranks(run),
            *(Text(plain(_cell(run, name))) for name in columns),
            "imported" if run.get("imported") else heard,
        )
    # In a pipe, each run keeps to one line, so that grep finds its whole name.
    console = Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH)
    console.print(table)
    if (more := found.get("total", 0) - len(found["runs"])) > 0:
        console.print(Text(f"and {more:,} more", "dim"))
    for run in found["runs"]:
        if why := _why(run):
            console.print(Text(plain(why), HEALTH_COLOURS[health_of(run)]), soft_wrap=True)


def _why(run: Json) -> str | None:
    if run.get("error"):
        return f"{run['run']} raised {run['error']}"
    if run.get("health") in (None, "healthy", "finished"):
        return None
    alert = f" {run['alert']['message']}" if run["alert"] else ""
    return f"{run['run']}: {run['health_reason']}{alert}"


def _cell(run: Json, column: str) -> str:
    if (latest := run["latest"].get(column)) is not None:
        mean = latest["mean"]
        text = "none" if mean is None else phrases.value(latest["metric"], mean)
        if latest["old"]:
            return f"{text} (old: step {latest['step']})"
        is_behind = latest["step"] < (run["step"] or 0) - 1  # The run's step may still be open.
        return f"{text} (step {latest['step']})" if is_behind else text
    value = run["config"].get(column.removeprefix("config."), "")
    return value if isinstance(value, str) else json.dumps(value)

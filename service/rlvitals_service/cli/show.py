"""`rlvitals show`: a run in the terminal."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rlvitals import catalog
from rlvitals_service.alerts import phrases
from rlvitals_service.cli.alerts import describe_alerts
from rlvitals_service.cli.options import AsJson, Token, Url, plain, print_json
from rlvitals_service.cli.runs import STATE_COLOURS, ranks
from rlvitals_service.client import Client, RefusedError
from rlvitals_service.errors import SetupError

_USUAL = (*catalog.HEADLINE, "reward", "entropy", "response_length", "effective_sample_size")
_BARS = "▁▂▃▄▅▆▇█"
_POINTS, _MOST_METRICS, _MOST_RESOLVED = 32, 12, 3
_POLL_SECONDS = 2.0

Json = dict[str, Any]


def show(
    run: str,
    metric: Annotated[
        list[str] | None, typer.Option("--metric", "-m", help="In place of the main ones.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run ends.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Summarise a run: its main metrics with sparklines, and its alerts."""
    client, console = Client(url, token), Console()
    if not follow:
        summary = _summarise(client, run, metric)
        return print_json(summary) if as_json else console.print(_render(summary))
    updates = _follow(client, run, metric)
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for summary in updates:
                live.update(_render(summary), refresh=True)
    for summary in updates:
        if as_json:
            print(json.dumps(summary), flush=True)
        else:
            console.print(_render(summary), "")
    return None


def _follow(client: Client, run: str, wanted: list[str] | None) -> Iterator[Json]:
    """Each summary that differs from the one before. It outlasts a restart of the sidecar."""
    summary = _summarise(client, run, wanted)
    yield summary
    while summary["state"] != "finished":
        time.sleep(_POLL_SECONDS)
        try:
            latest = _summarise(client, run, wanted)
        except SetupError as error:
            if isinstance(error, RefusedError) and error.status < 500:
                raise
            latest = summary | {"error": str(error)}
        if latest != summary:
            yield (summary := latest)


def _summarise(client: Client, run: str, wanted: list[str] | None) -> Json:
    [found] = client.get("/v1/runs", run=run)["runs"]
    present = [(name, role["role"]) for role in found["roles"] for name in role["metrics"]]
    names = [name for name, _ in present]
    if unknown := [name for name in wanted or () if name not in names]:
        raise SetupError(f"{run!r} has no metric {unknown[0]!r}. It has {', '.join(names[:40])}.")
    order = wanted or [name for name in _USUAL if name in names] or names[:_MOST_METRICS]
    chosen = sorted((pair for pair in present if pair[0] in order), key=lambda p: order.index(p[0]))
    return {
        "run": run,
        "state": found["state"],
        "step": found["step"],
        "ranks": ranks(found),
        "metrics": [row for pair in chosen if (row := _metric(client, run, *pair))],
        "alerts": client.get("/v1/alerts", run=run)["alerts"],
    }


def _metric(client: Client, run: str, name: str, role: str) -> Json | None:
    def points(**query: Any) -> list[Json]:
        series = client.get("/v1/series", run=run, metric=name, role=role, **query)["series"]
        return list(series[0]["points"]) if series else []

    if not (history := points(points=_POINTS)):
        return None
    recent = points(**{"from": history[-2:][0]["first_step"]})
    latest = ([point for point in recent if point["state"] != "open"] or recent or history)[-1]
    return {"metric": name, "role": role, "latest": latest, "history": history}


def _render(summary: Json) -> RenderableType:
    step = "" if summary["step"] is None else f" at step {summary['step']}"
    state = (summary["state"], STATE_COLOURS[summary["state"]])
    title = Text.assemble((plain(summary["run"]), "bold"), ": ", state, step)
    title.append(f", ranks: {summary['ranks']}")
    table = Table("Metric", "Latest", "Whole run", "Range", box=None, pad_edge=False)
    for row in summary["metrics"]:
        name, latest = row["metric"], row["latest"]
        label = name if row["role"] == "trainer" else f"{name} ({row['role']})"
        value = "none" if latest["mean"] is None else phrases.value(name, latest["mean"])
        note = "" if latest["state"] == "complete" else f" ({latest['state']})"
        table.add_row(Text(plain(label)), value + note, *_sparkline(name, row["history"]))
    resolved = [alert for alert in summary["alerts"] if alert["state"] != "firing"]
    firing = [alert for alert in summary["alerts"] if alert["state"] == "firing"]
    alerts = describe_alerts(resolved[-_MOST_RESOLVED:] + firing) or [Text("No alerts.", "dim")]
    error = [Text(f"Out of date: {plain(summary['error'])}", "red")] if "error" in summary else []
    return Group(title, *error, "", table, "", *alerts)


def _sparkline(metric: str, history: list[Json]) -> tuple[Text, str]:
    """Each bar is its stretch's most extreme step, so that no spike is averaged away."""
    known = [point for point in history if point["mean"] is not None]
    if not known:
        return Text(), ""
    low = min(point["lowest_mean"] for point in known)
    high = max(point["highest_mean"] for point in known)
    bars = ""
    for point in history:
        if (mean := point["mean"]) is None:
            bars += " "
            continue
        value = max(point["lowest_mean"], point["highest_mean"], key=lambda v: abs(v - mean))
        bars += _BARS[round((len(_BARS) - 1) * (value - low) / ((high - low) or 1))]
    return Text(bars, "cyan"), f"{phrases.value(metric, low)} to {phrases.value(metric, high)}"

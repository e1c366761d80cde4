"""`rlvitals show`: a run in the terminal."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Annotated, Any

import typer
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from rlvitals import catalog
from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.alerts import phrases
from rlvitals_service.cli.alerts import describe_alerts, is_standing
from rlvitals_service.cli.options import AsJson, Token, Url, print_json
from rlvitals_service.cli.runs import STATE_COLOURS, ranks

_MAIN_METRICS = (*catalog.HEADLINE, "reward", "entropy", "response_length", "effective_sample_size")
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_POINTS = 32
_MAX_METRICS = 12
_MAX_RESOLVED_ALERTS = 3
_MAX_UNWRAPPED_NAME = 22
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
    client, console = SidecarConnection(url, token), Console()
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


def _follow(client: SidecarConnection, run: str, wanted: list[str] | None) -> Iterator[Json]:
    """Each summary that differs from the one before. Polling goes on while the sidecar restarts."""
    summary = _summarise(client, run, wanted)
    yield summary
    while not _has_ended(summary):
        time.sleep(_POLL_SECONDS)
        try:
            latest = _summarise(client, run, wanted)
        except SetupError as error:
            if isinstance(error, RefusedError) and error.status < 500:
                raise
            latest = summary | {"error": str(error)}
        if latest != summary:
            yield (summary := latest)


def _has_ended(summary: Json) -> bool:
    """A run that is silent without an exception may only have lost its network."""
    raised = summary["state"] == "silent" and summary["exception"] is not None
    return raised or summary["state"] == "finished"


def _summarise(client: SidecarConnection, run: str, wanted: list[str] | None) -> Json:
    [found] = client.get("/v1/runs", run=run)["runs"]
    present = [(name, role["role"]) for role in found["roles"] for name in role["metrics"]]
    names = [name for name, _ in present]
    if unknown := [name for name in wanted or () if name not in names]:
        known = plain(", ".join(names[:40])) or "none yet"
        raise SetupError(f"{run!r} has no metric {unknown[0]!r}. It has {known}.")
    order = wanted or [name for name in _MAIN_METRICS if name in names] or names[:_MAX_METRICS]
    chosen = sorted((pair for pair in present if pair[0] in order), key=lambda p: order.index(p[0]))
    unpooled = {(name, role["role"]) for role in found["roles"] for name in role["unpooled"]}
    rows = [(pair, _metric_row(client, run, *pair)) for pair in chosen]
    return {
        "run": run,
        "state": found["state"],
        "exception": found.get("error"),  # Here `error` says why `--follow` is out of date.
        "step": found["step"],
        "ranks": ranks(found),
        "metrics": [row | {"pooled": pair not in unpooled} for pair, row in rows if row],
        "alerts": client.get("/v1/alerts", run=run)["alerts"],
    }


def _metric_row(client: SidecarConnection, run: str, name: str, role: str) -> Json | None:
    """A metric's downsampled history, and its latest step that is no longer open."""

    def points(**query: Any) -> list[Json]:
        series = client.get("/v1/series", run=run, metric=name, role=role, **query)["series"]
        return list(series[0]["points"]) if series else []

    if not (history := points(points=_SPARKLINE_POINTS)):
        return None
    # A point of the history may cover many steps, so fetch those of the last two in full.
    recent = points(**{"from": history[-2:][0]["first_step"]})
    latest = ([point for point in recent if point["state"] != "open"] or recent or history)[-1]
    return {"metric": name, "role": role, "latest": latest, "history": history}


def _render(summary: Json) -> RenderableType:
    step = "" if summary["step"] is None else f" at step {summary['step']}"
    state = (summary["state"], STATE_COLOURS[summary["state"]])
    title = Text.assemble((plain(summary["run"]), "bold"), ": ", state, step)
    title.append(f", ranks: {summary['ranks']}")
    standing = [alert for alert in summary["alerts"] if is_standing(alert, summary["state"])]
    incidents = {alert["incident"] for alert in standing}
    resolved = [alert for alert in summary["alerts"] if alert not in standing]
    causes = [alert for alert in resolved if alert.get("leads") and alert["incident"] in incidents]
    others = [alert for alert in resolved if alert not in causes][-_MAX_RESOLVED_ALERTS:]
    standing.sort(key=lambda alert: (alert["incident"], not alert.get("leads")))
    alerts = describe_alerts(others + causes + standing) or [Text("No alerts.", "dim")]
    problems = [
        Text(plain(f"{label} {summary[key]}"), "red")
        for key, label in (("exception", "It raised"), ("error", "Out of date:"))
        if summary.get(key)
    ]
    return Group(title, *problems, "", _table(summary["metrics"]), "", *alerts)


def _table(rows: list[Json]) -> RenderableType:
    if not rows:
        return Text("No metrics yet.", "dim")
    table = Table("Metric", "Latest", "Step", "Whole run", "Range", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    # A narrow terminal shrinks the sparklines first. Long names wrap, to leave them some room.
    table.columns[0].no_wrap = all(len(row["metric"]) <= _MAX_UNWRAPPED_NAME for row in rows)
    for index in (1, 2, 4):
        table.columns[index].no_wrap = True
    for row in rows:
        name, latest = row["metric"], row["latest"]
        label = _with_notes(
            name, row["role"] != "trainer" and row["role"], not row["pooled"] and "not pooled"
        )
        value = _with_notes(
            "none" if latest["mean"] is None else phrases.value(name, latest["mean"]),
            latest["state"] != "complete" and latest["state"],
            latest["nonfinite"] and f"{latest['nonfinite']} non-finite",
        )
        table.add_row(label, value, str(latest["step"]), *_trend(name, row["history"]))
    return table


def _with_notes(text: str, *notes: object) -> Text:
    """The text, followed in brackets by those notes that are not false."""
    remarks = ", ".join(str(note) for note in notes if note)
    return Text(plain(f"{text} ({remarks})" if remarks else text))


def _trend(metric: str, history: list[Json]) -> tuple[RenderableType, str]:
    known = [point for point in history if point["mean"] is not None]
    if not known:
        return "", ""
    low = min(point["lowest_mean"] for point in known)
    high = max(point["highest_mean"] for point in known)
    span = f"{phrases.value(metric, low)} to {phrases.value(metric, high)}"
    return _Sparkline(history, low, high), span


@dataclass
class _Sparkline:
    """A sparkline that shrinks to its column, because cropping would hide the newest steps."""

    history: list[Json]
    low: float
    high: float

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self.history))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        size = len(self.history)
        width = min(size, options.max_width)
        buckets = (self.history[i * size // width : (i + 1) * size // width] for i in range(width))
        yield Text("".join(map(self._bar, buckets)), "cyan")

    def _bar(self, bucket: list[Json]) -> str:
        """The bucket's most extreme step, so that no spike is averaged away."""
        if not (known := [point for point in bucket if point["mean"] is not None]):
            return " "
        # Measured from the run's median, because any two steps are equally far from their mean.
        baseline = median(point["mean"] for point in self.history if point["mean"] is not None)
        ends = [point[end] for point in known for end in ("highest_mean", "lowest_mean")]
        value: float = max(ends, key=lambda end: abs(end - baseline))
        return _BARS[round((len(_BARS) - 1) * (value - self.low) / ((self.high - self.low) or 1))]

"""`rlvitals show`: a run in the terminal, or several side by side."""

import json
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from rlvitals import catalog
from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli.alerts import describe_alerts, is_standing
from rlvitals_service.cli.comparison import describe_comparison
from rlvitals_service.cli.metric_table import Json, metric_table
from rlvitals_service.cli.options import AsJson, Token, Url, print_json
from rlvitals_service.cli.runs import HEALTH_COLOURS, STATE_COLOURS, ranks

_MAIN_METRICS = (*catalog.HEADLINE, "reward", "entropy", "response_length", "effective_sample_size")
_SPARKLINE_POINTS = 32
_MAX_METRICS = 12
_MAX_LISTED_NAMES = 40
_MAX_RESOLVED_ALERTS = 3
_POLL_SECONDS = 2.0


def show(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")],
    metric: Annotated[
        list[str] | None,
        typer.Option("--metric", "-m", help="In place of the main ones. * and ? are wildcards."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the runs end.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Summarise a run's health, metrics and alerts, or compare several runs with the first."""
    console = Console()
    read = partial(_read, SidecarConnection(url, token), list(dict.fromkeys(runs)), metric)
    if not follow:
        summary = read()
        return print_json(summary) if as_json else console.print(_render(summary))
    updates = _follow(read)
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


def _follow(read: Callable[[], Json]) -> Iterator[Json]:
    """Each summary that differs from the one before. Polling goes on while the sidecar restarts."""
    summary = read()
    yield summary
    while not all(map(_has_ended, summary.get("runs", [summary]))):
        time.sleep(_POLL_SECONDS)
        try:
            latest = read()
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


def _read(client: SidecarConnection, names: list[str], patterns: list[str] | None) -> Json:
    """One run's summary, or else several under `runs`, with their `comparison`."""
    comparison = client.get("/v1/compare", run=names) if len(names) > 1 else None
    present = comparison["runs"] if comparison else names
    runs = [client.get("/v1/runs", run=name)["runs"][0] for name in present]
    if "health" not in runs[0]:
        raise SetupError(f"The sidecar at {client.url} is older than this command. Upgrade it.")
    metrics = _choose_metrics(runs, patterns)
    summaries = [_summarise(client, run, metrics) for run in runs]
    return {"runs": summaries, "comparison": comparison} if comparison else summaries[0]


def _metrics_of(*runs: Json) -> list[str]:
    names = (name for run in runs for role in run["roles"] for name in role["metrics"])
    return list(dict.fromkeys(names))


def _choose_metrics(runs: list[Json], patterns: list[str] | None) -> list[str]:
    names = _metrics_of(*runs)
    if not patterns:
        return [name for name in _MAIN_METRICS if name in names] or names[:_MAX_METRICS]
    chosen = []
    for pattern in patterns:
        # A metric's own name may hold a wildcard.
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise _no_such_metric(runs, pattern, names)
        chosen += found
    return list(dict.fromkeys(chosen))


def _no_such_metric(runs: list[Json], pattern: str, names: list[str]) -> SetupError:
    known = plain(", ".join(names[:_MAX_LISTED_NAMES])) or "none yet"
    if (unlisted := len(names) - _MAX_LISTED_NAMES) > 0:
        known += f" and {unlisted:,} more, which -m '*' shows"
    if len(runs) > 1:
        return SetupError(f"None of these runs has a metric {pattern!r}. They have {known}.")
    return SetupError(f"{runs[0]['run']!r} has no metric {pattern!r}. It has {known}.")


def _summarise(client: SidecarConnection, run: Json, metrics: list[str]) -> Json:
    name = run["run"]
    held = [
        (metric, role) for metric in metrics for role in run["roles"] if metric in role["metrics"]
    ]
    rows = [row for pair in held if (row := _metric_row(client, name, *pair))]
    return {
        "run": name,
        "state": run["state"],
        "health": run["health"],
        "health_reason": run["health_reason"],
        "imported": run["imported"],
        "exception": run["error"],  # Here `error` says why `--follow` is out of date.
        "step": run["step"],
        "ranks": ranks(run),
        "metrics": rows,
        "other_metrics": len(set(_metrics_of(run)) - set(metrics)),
        "alerts": client.get("/v1/alerts", run=name)["alerts"],
    }


def _metric_row(client: SidecarConnection, run: str, metric: str, role: Json) -> Json | None:
    """A metric's downsampled history, and its latest step."""
    where = {"metric": metric, "role": role["role"]}
    found = client.get("/v1/series", run=run, points=_SPARKLINE_POINTS, **where)
    if not found["series"]:
        return None
    [series] = found["series"]
    return where | {
        "latest": series["latest"],
        "history": series["points"],
        "pooled": found["pooled"],
    }


def _render(summary: Json) -> RenderableType:
    parts = describe_comparison(summary) if "runs" in summary else _describe(summary)
    if error := summary.get("error"):
        parts.insert(0, Text(plain(f"Out of date: {error}"), "red"))
    return Group(*parts)


def _describe(summary: Json) -> list[RenderableType]:
    step = "" if summary["step"] is None else f" at step {summary['step']}"
    state = (summary["state"], STATE_COLOURS[summary["state"]])
    title = Text.assemble((plain(summary["run"]), "bold"), ": ", state, step)
    title.append(", imported" if summary["imported"] else f", ranks: {summary['ranks']}")
    health, reason = summary["health"], summary["health_reason"]
    verdict = Text.assemble((health.capitalize(), HEALTH_COLOURS[health]), ". ", plain(reason))
    lines: list[RenderableType] = [title, verdict]
    if summary["exception"] and summary["exception"] not in reason:
        lines.append(Text(plain(f"It raised {summary['exception']}"), "red"))
    lines += ["", metric_table(summary["metrics"])]
    if others := summary["other_metrics"]:
        lines.append(Text(f"It has {others:,} more, which -m '*' shows.", "dim"))
    return [*lines, "", *_alerts(summary)]


def _alerts(summary: Json) -> list[Text]:
    standing = [alert for alert in summary["alerts"] if is_standing(alert, summary["state"])]
    incidents = {alert["incident"] for alert in standing}
    resolved = [alert for alert in summary["alerts"] if alert not in standing]
    causes = [alert for alert in resolved if alert.get("leads") and alert["incident"] in incidents]
    others = [alert for alert in resolved if alert not in causes][-_MAX_RESOLVED_ALERTS:]
    standing.sort(key=lambda alert: (alert["incident"], not alert.get("leads")))
    return describe_alerts(others + causes + standing) or [Text("No alerts.", "dim")]

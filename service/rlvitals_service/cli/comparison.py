"""Several runs in the terminal, as `/v1/compare` compares them."""

from collections import defaultdict

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from rlvitals.text import plain
from rlvitals_service.alerts import phrases
from rlvitals_service.cli.metric_table import Json, metric_table
from rlvitals_service.cli.runs import HEALTH_COLOURS

_WORST_FIRST = ("critical", "warning", "unknown", "healthy", "finished")


def describe_comparison(summary: Json) -> list[RenderableType]:
    runs, found = summary["runs"], summary["comparison"]
    sentences = [
        *(
            f"There is no run named {name!r}. It may have been deleted."
            for name in found["missing"]
        ),
        *([found["best"]["message"]] if found["best"] else []),
        *(parting["message"] for parting in found["partings"]),
    ]
    return [
        *_troubles(runs),
        _run_table(runs, found["scores"]),
        "",
        *(Text(plain(sentence)) for sentence in sentences),
        "",
        *_differences(found),
        "",
        metric_table(_rows_by_metric(runs)),
    ]


def _troubles(runs: list[Json]) -> list[RenderableType]:
    """A line for each run that is not known to be well, with the worst first."""
    lines: list[RenderableType] = [
        Text.assemble(
            (run["health"].capitalize(), HEALTH_COLOURS[run["health"]]),
            plain(f". {run['run']}: {run['health_reason']}"),
        )
        for run in sorted(runs, key=lambda run: _WORST_FIRST.index(run["health"]))
        if run["health"] not in ("healthy", "finished")
    ]
    return [*lines, ""] if lines else []


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(plain(heading)), overflow="fold")
    return table


def _run_table(runs: list[Json], scores: list[Json]) -> Table:
    table = _table("Run", "Health", "Step", *(board["title"] for board in scores))
    for index, run in enumerate(runs):
        table.add_row(
            Text(plain(run["run"]) + (" (imported)" if run["imported"] else "")),
            Text(run["health"], HEALTH_COLOURS[run["health"]]),
            "" if run["step"] is None else str(run["step"]),
            *(_score(board["metric"], board["values"][index]) for board in scores),
        )
    return table


def _score(metric: str, recent: Json | None) -> str:
    if recent is None:
        return ""
    first, last = recent["first_step"], recent["step"]
    steps = f"step {last}" if first == last else f"steps {first} to {last}"
    return f"{phrases.value(metric, recent['mean'])} ({steps})"


def _differences(found: Json) -> list[RenderableType]:
    table = _table("Setting", "Value", "Runs")
    for difference in found["differences"]:
        if difference["incidental"]:
            continue
        runs_with = defaultdict(list)
        for run, value in zip(found["configured"], difference["values"], strict=True):
            runs_with["(not set)" if value is None else value].append(run)
        for place, (value, runs) in enumerate(runs_with.items()):
            cells = ("" if place else difference["key"], value, ", ".join(runs))
            table.add_row(*(Text(plain(cell)) for cell in cells))
    notes = []
    if not table.rows and len(found["configured"]) > 1:
        notes.append("No settings differ.")
    if incidental := [each["key"] for each in found["differences"] if each["incidental"]]:
        notes.append(f"Output folders and names differ in {phrases.joined(incidental)}.")
    if without := [run for run in found["runs"] if run not in found["configured"]]:
        notes.append(f"No config came from {phrases.joined(without)}.")
    if changed := found["reconfigured"]:
        notes.append(f"Earlier steps of {phrases.joined(changed)} ran with other settings.")
    return [*([table] if table.rows else []), *(Text(plain(note), "dim") for note in notes)]


def _rows_by_metric(runs: list[Json]) -> list[Json]:
    grouped = defaultdict(list)
    for run in runs:
        for row in run["metrics"]:
            grouped[row["metric"], row["role"]].append(row | {"run": run["run"]})
    return [row for rows in grouped.values() for row in rows]

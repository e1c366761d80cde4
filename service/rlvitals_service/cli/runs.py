"""The commands on whole runs: `runs`, `export` and `delete`."""

import gzip
import shutil
import sys
import time
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.alerts.phrases import duration
from rlvitals_service.cli.options import AsJson, FirstStep, LastStep, Token, Url, print_json

STATE_COLOURS = {"running": "green", "silent": "red", "finished": "dim"}
HEALTH_COLOURS = {
    "critical": "red",
    "warning": "yellow",
    "unknown": "magenta",
    "healthy": "green",
    "finished": "dim",
}


class ExportFormat(str, Enum):
    csv = "csv"
    jsonl = "jsonl"


def runs(as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """List the runs, starting with the one that pushed last."""
    client = SidecarConnection(url, token)
    found = client.get("/v1/runs")["runs"]
    alerts = client.get("/v1/alerts")["alerts"]
    firing = Counter(alert["run"] for alert in alerts if alert["state"] == "firing")
    # A run that was heard from after an alert ended has gone on, and finished anew.
    heard = {run["run"]: run["heard_at"] for run in found}
    ended = [alert for alert in alerts if alert["resolution"] == "finished"]
    at_finish = Counter(a["run"] for a in ended if a["resolved_at"] >= heard.get(a["run"], 0))
    if as_json:
        return print_json({"runs": [run | {"firing": firing[run["run"]]} for run in found]})
    if not found:
        return print("No runs yet. Add an rlvitals.Reporter to a trainer, or try `rlvitals demo`.")
    table = Table("Run", "State", "Step", "Ranks", "Alerts", "Last heard", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for run in found:
        count, when = firing[run["run"]], "firing"
        if run["state"] == "finished" and not count:
            count, when = at_finish[run["run"]], "at the end"
        table.add_row(
            Text(plain(run["run"])),
            Text(run["state"], STATE_COLOURS[run["state"]]),
            "" if run["step"] is None else str(run["step"]),
            ranks(run),
            Text(f"{count} {when}", "red") if count else "",
            f"{duration(max(1, time.time() - run['heard_at']))} ago",
        )
    console = Console()
    console.print(table)
    for run in found:
        if run.get("error"):
            line = f"{run['run']} raised {run['error']}"
            console.print(Text(plain(line), "red"), soft_wrap=True)
    return None


def ranks(run: dict[str, Any]) -> str:
    """How many ranks of the run's first role are reporting, such as `7 of 8`."""
    role = run["roles"][0]
    size = role["world_size"]
    return str(size) if role["state"] == "finished" else f"{role['ranks']} of {size}"


def export(
    run: str,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file, in place of standard output.")
    ] = None,
    file_format: Annotated[
        ExportFormat | None, typer.Option("--format", show_default="by the file's ending, or csv")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
    role: Annotated[str | None, typer.Option(help="Only this role.")] = None,
    first: FirstStep = None,
    last: LastStep = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Write a run's pooled values as CSV, or all of its records as JSON Lines."""
    suffixes = {ending.lower() for ending in output.suffixes[-2:]} if output else set()
    is_jsonl = as_json or suffixes & {".json", ".jsonl", ".ndjson"}
    file_format = file_format or (ExportFormat.jsonl if is_jsonl else ExportFormat.csv)
    query = {"run": run, "format": file_format.value, "role": role, "from": first, "to": last}
    with SidecarConnection(url, token).open("GET", "/v1/export", **query) as reply:
        if output is None:
            return shutil.copyfileobj(reply, sys.stdout.buffer)
        try:
            _save(reply, output)
        except OSError as error:
            raise SetupError(f"Can't write {output}: {error.strerror}.") from None


def _save(reply: BinaryIO, output: Path) -> None:
    """Write a draft and then rename it, so that an interrupted export replaces nothing."""
    opener = gzip.open if output.suffix.lower() == ".gz" else open
    if output.exists() and not output.is_file():  # A pipe or a device can't be replaced.
        with opener(output, "wb") as file:
            return shutil.copyfileobj(reply, file)
    output = output.resolve()
    draft = output.with_name(f"{output.name}.part")
    try:
        with opener(draft, "wb") as file:
            shutil.copyfileobj(reply, file)
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def delete(
    run: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Delete a run, with its alerts and rollouts, for good."""
    client = SidecarConnection(url, token)
    [found] = client.get("/v1/runs", run=run)["runs"]
    if not yes:
        is_running = found["state"] == "running"
        warning = " It is still running, so its next push starts it again." if is_running else ""
        typer.confirm(f"This deletes {run!r} for good.{warning} Go on?", abort=True)
    client.call("DELETE", "/v1/runs", run=run)
    print(f"Deleted {run!r}.")

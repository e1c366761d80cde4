"""The commands on whole runs: `export` and `delete`, and how the others word a run."""

import gzip
import shutil
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals_service.cli.options import FirstStep, LastStep, Token, Url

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


def health_of(run: dict[str, Any]) -> str:
    """A sidecar of an earlier version gives no verdict."""
    return str(run.get("health", "unknown"))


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

"""`rlvitals import`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress, TaskID

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli.options import AsJson, Encoding, MappedNames, Token, Url, print_json

if TYPE_CHECKING:
    from rlvitals_service.importers.contents import ImportedRun


def import_file(
    file: Annotated[
        Path,
        typer.Argument(
            help="A verl log, a trainer_state.json, TensorBoard events, CSV or JSON Lines."
        ),
    ],
    run: Annotated[
        str | None, typer.Option(help="The run's name, or which of the file's runs to take.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what the file holds. Needs no sidecar.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    encoding: Encoding = None,
    mapped: MappedNames = None,
) -> None:
    """Load a past run into the sidecar. Repeating it adds only what is new."""
    from rlvitals_service.alerts.coverage import coverage
    from rlvitals_service.importers import contents
    from rlvitals_service.importers.name_map import NameMap

    client = None if dry_run else SidecarConnection(url, token)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading", total=None)
        runs = contents.read_runs(file, run, encoding, NameMap.parse(mapped))
        covered = {
            each.name: coverage({name: role.metrics for name, role in each.roles.items()})
            for each in runs
        }
        results: list[dict[str, Any]] = [
            each.describe() | {"watched": covered[each.name].watched} for each in runs
        ]
        if client:
            added = _send(client, runs, progress, task)
            results = [each | {"added": added[each["run"]]} for each in results]
    if as_json:
        print_json({"runs": results})
    for result in [] if as_json else results:
        _print_summary(result)
        for line in covered[result["run"]].lines():
            print(line)
    # Only a warning: an import gives no verdict, and the sidecar may have rules of its own.
    for name, found in covered.items():
        if problem := found.problem(name):
            print(f"Warning: {problem}", file=sys.stderr)


def _send(
    client: SidecarConnection, runs: list["ImportedRun"], progress: Progress, task: TaskID
) -> dict[str, int]:
    """Send what the sidecar lacks, and return how many records were new in each run."""
    from rlvitals_service.importers import comparing, upload

    # Every run is compared before any is sent, so that a refusal stores nothing.
    missing = [
        comparing.missing(run, upload.without_stored_configs(run, upload.stored(client, run.name)))
        for run in runs
    ]
    added = {run.name: 0 for run in runs}
    warned: set[str] = set()
    total, sent = sum(map(len, missing)), 0
    for run, entries in zip(runs, missing, strict=True):
        for push in upload.batches(run, entries):
            try:
                answer = upload.send(client, push)
            except SetupError as error:
                raise SetupError(
                    f"{error} {sent:,} of {total:,} records were sent. Repeat the command "
                    "to send the rest."
                ) from None
            added[run.name] += answer.accepted
            for warning in sorted(set(answer.warnings) - warned):
                warned.add(warning)
                progress.console.print(f"Warning: {warning}", markup=False, soft_wrap=True)
            before, sent = sent, sent + len(push.records)
            progress.update(task, description="Sending", total=total, completed=sent)
            # Without a terminal for the bar, print a line after each tenth but the last.
            if progress.disable and before * 10 // total < sent * 10 // total < 10:
                progress.console.print(f"Sent {sent:,} of {total:,} records.")
        for push in upload.config_pushes(run):
            upload.send(client, push)
    return added


def _print_summary(result: dict[str, Any]) -> None:
    from rlvitals import catalog

    added = f"{result['added']:,} new" if "added" in result else "none sent"
    print(f"{plain(result['run'])}: {result['records']:,} records, {added}")
    for role in result["roles"]:
        parts = [f"steps {role['first_step']} to {role['last_step']}"]
        if resumes := role["resumed_at"]:
            parts.append(f"resumed at {', '.join(map(str, resumes))}")
        parts.append(f"{len(role['metrics']):,} metrics, {len(role['unpooled']):,} not pooled")
        if known := [name for name in role["metrics"] if catalog.describe(name)]:
            parts.append(f"in the catalog: {', '.join(known)}")
        print(plain(f"  {role['role']}: {'; '.join(parts)}"))

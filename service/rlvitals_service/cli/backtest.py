"""`rlvitals backtest`."""

import sys
import tempfile
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli.alerts import print_alerts
from rlvitals_service.cli.options import AsJson, Encoding, MappedNames, Token, Url, print_json
from rlvitals_service.cli.serve import Config

if TYPE_CHECKING:
    from rlvitals_service.alerts.config import AlertConfig


class FailOn(str, Enum):
    info = "info"
    warning = "warning"
    critical = "critical"
    never = "never"


def backtest(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_FILE", help="A stored run, or any file that `import` reads."
        ),
    ],
    config: Config = None,
    fail_on: Annotated[
        FailOn, typer.Option(help="The least severity that gives status 1.")
    ] = FailOn.warning,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
    encoding: Encoding = None,
    mapped: MappedNames = None,
) -> None:
    """Run the alert rules over a past run, without notifying anyone.

    The exit status is 0 if it stays quiet, 1 if an alert fires, and 2 on an error, which
    includes a run in which no rule watches any name.
    """
    from rlvitals_service import settings
    from rlvitals_service.alerts.coverage import Coverage

    rules = settings.load(config).alerts
    if _is_file(Path(source)):
        results = _over_file(Path(source), rules, encoding, mapped)
    elif mapped:
        raise SetupError(f"--map is for a file, and {source!r} is none. Give it to `import`.")
    else:
        body = {"run": source, "alerts": rules.model_dump(exclude_unset=True) if config else None}
        try:
            results = [
                SidecarConnection(url, token, timeout=3600).call("POST", "/v1/backtest", body)
            ]
        except SetupError as error:
            raise SetupError(
                f"{source!r} is not a file, so it was taken for a run. {error}"
            ) from None

    # A sidecar from before these fields does not say what its rules watched.
    covered = {r["run"]: Coverage(r["watched"], r["unwatched"]) for r in results if "watched" in r}
    problems = {run: problem for run, each in covered.items() if (problem := each.problem(run))}
    if as_json:
        print_json({"runs": results})
    for result in [] if as_json else results:
        if result["run"] in problems and not result["alerts"]:
            continue
        counts = f"alerts: {len(result['alerts'])}, incidents: {result['incidents']}"
        print(f"{plain(result['run'])}: {result['steps']:,} steps; {counts}")
        for line in covered[result["run"]].lines() if result["run"] in covered else ():
            print(line)
        print_alerts(result["alerts"])
    failing = list(FailOn)[list(FailOn).index(fail_on) :]
    if any(alert["severity"] in failing for result in results for alert in result["alerts"]):
        for problem in problems.values():
            print(f"Warning: {problem}", file=sys.stderr)
        raise typer.Exit(1)
    if problems:
        raise SetupError(" ".join(problems.values()))


def _is_file(path: Path) -> bool:
    """A run is often named after its output folder, so only a folder of event files counts."""
    return path.is_file() or (path.is_dir() and any(path.glob("*tfevents*")))


def _over_file(
    path: Path, rules: "AlertConfig", encoding: str | None, mapped: list[str] | None
) -> list[dict[str, Any]]:
    import msgspec

    from rlvitals_service.alerts.backtest import replay
    from rlvitals_service.cli.loading import load_file
    from rlvitals_service.importers.name_map import NameMap
    from rlvitals_service.store.database import Database

    with tempfile.TemporaryDirectory(prefix="rlvitals-") as folder:
        database = Database(Path(folder))
        try:
            runs = load_file(database, path, encoding, NameMap.parse(mapped))
            with database.read() as tx:
                return [msgspec.to_builtins(replay(tx, run, rules)) for run in runs]
        finally:
            database.close()

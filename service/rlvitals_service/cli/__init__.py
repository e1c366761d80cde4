"""The `rlvitals` command. Each subcommand imports what is heavy only when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli import alerts, grafana
from rlvitals_service.cli.backtest import backtest
from rlvitals_service.cli.database import backup, migrate
from rlvitals_service.cli.demo import demo
from rlvitals_service.cli.diagnose import diagnose
from rlvitals_service.cli.doctor import doctor
from rlvitals_service.cli.importing import import_file
from rlvitals_service.cli.run_list import runs
from rlvitals_service.cli.runs import delete, export
from rlvitals_service.cli.serve import serve
from rlvitals_service.cli.show import show
from rlvitals_service.cli.sync import sync
from rlvitals_service.cli.watch import watch
from rlvitals_service.cli.whatif import whatif

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(demo)
app.command()(runs)
app.command()(show)
app.add_typer(alerts.app, name="alerts")
app.add_typer(grafana.app, name="grafana")
app.command()(backtest)
app.command()(whatif)
app.command()(diagnose)
app.command("import")(import_file)
app.command()(watch)
app.command()(sync)
app.command()(export)
app.command()(delete)
app.command()(doctor)
app.command()(backup)
app.command()(migrate)


@app.callback(invoke_without_command=True)
def _options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Exactly pooled, live metrics and alerts for RL training of language models."""
    if show_version:
        print(version("rlvitals"))
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="rlvitals")
    except SetupError as error:
        print("rlvitals:", "\n".join(map(plain, str(error).splitlines())), file=sys.stderr)
        sys.exit(2)

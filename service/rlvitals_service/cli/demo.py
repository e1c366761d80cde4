"""`rlvitals demo`."""

from typing import Annotated

import typer

from rlvitals.errors import SetupError
from rlvitals.wire import DEFAULT_PORT
from rlvitals_service.cli.options import Token
from rlvitals_service.cli.serve import DataDir
from rlvitals_service.demo.scenario import FAULTS, FaultName


def demo(
    fault: Annotated[
        FaultName, typer.Option(help="What goes wrong, halfway through or from the launch.")
    ] = FaultName.STALE_SAMPLER,
    # Not from RLVITALS_URL, or a trainer's shell would send the demo's alerts to real receivers.
    url: Annotated[
        str | None, typer.Option(help="A running sidecar to use, instead of starting one.")
    ] = None,
    token: Token = None,
    port: Annotated[
        int, typer.Option(min=1, max=65535, envvar="RLVITALS_PORT", help="Its own sidecar's port.")
    ] = DEFAULT_PORT,
    data_dir: DataDir = None,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="Train at full speed and end, instead of serving on.")
    ] = False,
    step_seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=60,
            help="The least time that a step takes.",
            show_default="0.5, or 0 with --exit",
        ),
    ] = None,
    public_url: Annotated[
        str | None, typer.Option(help="The address to print, if a browser can't open --url.")
    ] = None,
) -> None:
    """Train a tiny language model on two ranks, break something, and watch the alert say what."""
    # Imported here so that the other commands start without them.
    from rlvitals_service.demo.launch import run_demo
    from rlvitals_service.demo.processes import Interrupted

    if url is not None and data_dir is not None:
        raise SetupError("The sidecar at --url keeps its own data. Leave out --data-dir or --url.")
    try:
        run_demo(
            FAULTS[fault],
            url,
            token,
            port,
            data_dir,
            watched=not exit_when_done,
            step_seconds=step_seconds,
            public_url=public_url,
        )
    except Interrupted as stop:
        raise typer.Exit(128 + stop.number) from None

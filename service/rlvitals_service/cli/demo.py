"""`rlvitals demo`."""

from typing import Annotated

import typer

from rlvitals.wire import DEFAULT_PORT
from rlvitals_service.cli.serve import DataDir


def demo(
    port: Annotated[
        int, typer.Option(min=1, max=65535, envvar="RLVITALS_PORT", help="The sidecar's port.")
    ] = DEFAULT_PORT,
    data_dir: DataDir = None,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="Train at full speed and end, instead of serving on.")
    ] = False,
) -> None:
    """Train a tiny language model on two ranks, break one's sampler, and watch the alert fire."""
    # Imported here so that the other commands start without them.
    from rlvitals_service.demo.launch import run_demo
    from rlvitals_service.demo.processes import Interrupted

    try:
        run_demo(port, data_dir, keep_serving=not exit_when_done)
    except Interrupted as stop:
        raise typer.Exit(128 + stop.number) from None

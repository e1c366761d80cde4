"""`rlvitals serve`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(help: str, default: str | bool = False, **options: Any) -> Any:
    """An option that is None unless given, so that the environment and the file can set it."""
    return typer.Option(help=help, show_default=default, **options)


Config = Annotated[Path | None, _option("A TOML file of settings.", envvar="RLVITALS_CONFIG")]
DataDir = Annotated[Path | None, _option("Where data is kept.", "~/.local/share/rlvitals")]
DatabaseUrl = Annotated[str | None, _option("A database to use in place of the folder's SQLite.")]


def serve(
    host: Annotated[str | None, _option("The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[int | None, _option("The port to listen on.", "9747")] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    config: Config = None,
    wandb_project: Annotated[str | None, _option("Export to this W&B project.")] = None,
    step_timeout: Annotated[
        float | None, _option("Seconds that a step waits for its ranks.", "120")
    ] = None,
    stale_after: Annotated[
        float | None, _option("Seconds until a silent run leaves /metrics.", "900")
    ] = None,
    keep_rank_steps: Annotated[
        int | None, _option("The latest steps that keep each rank's values.", "2000")
    ] = None,
    rollout_budget_mb: Annotated[
        float | None, _option("The megabytes of rollouts to keep for each run.", "256")
    ] = None,
    token: Annotated[str | None, _option("A token for everything. Prefer RLVITALS_TOKEN.")] = None,
    push_token: Annotated[str | None, _option("A token that can only push.")] = None,
    read_token: Annotated[str | None, _option("A token that can only read.")] = None,
    admin_token: Annotated[str | None, _option("A token that can delete and mute too.")] = None,
    no_auth: Annotated[
        bool | None, typer.Option("--no-auth", help="Serve other machines without a token.")
    ] = None,
    allowed_hosts: Annotated[str | None, _option("Other names of this sidecar.")] = None,
    tls_cert: Annotated[Path | None, _option("A PEM certificate, to serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, _option("Its PEM key.")] = None,
    alertmanager_url: Annotated[str | None, _option("Send alerts to this Alertmanager.")] = None,
    slack_url: Annotated[str | None, _option("Send alerts to this Slack webhook.")] = None,
    webhook_url: Annotated[str | None, _option("Post alerts as JSON to this address.")] = None,
    public_url: Annotated[
        str | None, _option("This sidecar's address in links.", "from --host and --port")
    ] = None,
) -> None:
    """Run the sidecar: take pushes, pool them, and feed the page, Prometheus and W&B."""
    flags = dict(locals())  # Each parameter has the name of the setting that it overrides.
    from rlvitals_service import settings
    from rlvitals_service.api import server

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rlvitals_service").setLevel(logging.INFO)
    server.serve(settings.load(**flags))

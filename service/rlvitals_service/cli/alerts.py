"""`rlvitals alerts` and its subcommands."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.text import Text

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.alerts.wording import AT_END_OF_FILE, ENDINGS, way_back
from rlvitals_service.cli.options import AsJson, Token, Url, print_json

app = typer.Typer()

_COLOURS = {"info": "blue", "warning": "yellow", "critical": "red"}
AlertId = Annotated[int, typer.Argument(metavar="ID", help="From `rlvitals alerts`.")]


@app.callback(invoke_without_command=True)
def list_alerts(
    context: typer.Context,
    run: Annotated[str | None, typer.Option(help="Only this run's.")] = None,
    firing: Annotated[bool, typer.Option("--firing", help="Only those firing now.")] = False,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """List alerts, or show, acknowledge, mute or test them."""
    if command := context.invoked_subcommand:
        # Ignoring a --url here would act on another sidecar's alert.
        sources = filter(None, map(context.get_parameter_source, context.params))
        if any(source.name == "COMMANDLINE" for source in sources):
            raise SetupError(f"Put the options after `alerts {command}`.")
        return
    client = SidecarConnection(url, token)
    if run is not None:
        client.get("/v1/runs", run=run)  # A mistyped name must not pass for a run without alerts.
    alerts = client.get("/v1/alerts", run=run)["alerts"]
    if firing:
        alerts = [each for each in alerts if each["state"] == "firing" and not each.get("imported")]
    if as_json:
        print_json({"alerts": alerts})
    elif alerts:
        print_alerts(alerts)
    else:
        print("No alerts.")


@app.command()
def show(alert_id: AlertId, as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """Print the story of an alert's incident, as the Markdown that the page copies."""
    story = SidecarConnection(url, token).get(f"/v1/alerts/{alert_id}/story")
    if as_json:
        print_json(story)
    else:
        for line in story["markdown"].splitlines():
            print(plain(line))


@app.command()
def ack(
    alert_id: AlertId,
    undo: Annotated[bool, typer.Option("--undo", help="Take an acknowledgement back.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Mark an alert as seen, for everyone who reads it. That lapses if it gets worse."""
    method = "DELETE" if undo else "POST"
    print_alerts([SidecarConnection(url, token).call(method, f"/v1/alerts/{alert_id}/acknowledge")])


@app.command()
def mute(
    alert_id: AlertId,
    hours: Annotated[float, typer.Option(min=0, help="For how long. 0 unmutes.")] = 24,
    url: Url = None,
    token: Token = None,
) -> None:
    """Keep an alert's rule from notifying on that run. It still fires."""
    path = f"/v1/alerts/{alert_id}/mute"
    print_alerts([SidecarConnection(url, token).call("POST", path, seconds=3600 * hours)])


@app.command("test")
def send_sample(
    config: Annotated[
        Path | None, typer.Option(help="Use this file's receivers directly, with no sidecar.")
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Send a sample alert to each receiver. Exits with 1 if any fails."""
    if config:
        from rlvitals_service import settings
        from rlvitals_service.exporters.wandb.sdk import WandbClient
        from rlvitals_service.notify import receivers, sample

        loaded = settings.load(config)
        wandb = WandbClient(loaded.wandb_project, loaded.data_dir) if loaded.wandb_project else None
        built = receivers.build(
            loaded.all_receivers, loaded.link_base, wandb.alert if wandb else None
        )
        answer = msgspec.to_builtins(sample.send(built))
    else:
        answer = SidecarConnection(url, token).call("POST", "/v1/alerts/test")
    if not (outcomes := answer["receivers"]):
        raise SetupError(
            "There are no receivers. Set alertmanager_url, slack_url, webhook_url or wandb_project."
        )
    for each in outcomes:
        print(plain(f"{each['receiver']}: {each['error'] or 'ok'}"))
    if any(each["error"] for each in outcomes):
        raise typer.Exit(1)


def print_alerts(alerts: list[dict[str, Any]]) -> None:
    for line in describe_alerts(alerts):
        Console(soft_wrap=True).print(line)


def is_standing(alert: dict[str, Any], run_state: str = "finished") -> bool:
    """Whether it is firing, or was when its run finished."""
    return bool(alert["state"] == "firing" or alert["resolution"] == run_state == "finished")


def describe_alerts(alerts: list[dict[str, Any]]) -> list[Text]:
    """A sidecar of an earlier version sends fewer fields, so the later ones are optional."""
    lines = []
    sizes = Counter(alert["incident"] for alert in alerts)
    for alert in alerts:
        notes = [alert["state"]]
        if alert["resolution"] in ENDINGS:
            notes = [ENDINGS[alert["resolution"]]]
        elif alert["resolved_step"] is not None:
            notes = [f"resolved at step {alert['resolved_step']}"]
        if alert.get("imported"):
            notes = ["imported", AT_END_OF_FILE if is_standing(alert) else notes[0]]
        if alert.get("leads") and sizes[alert["incident"]] > 1:
            notes.append("likeliest cause")
        if alert.get("cause"):
            notes.append(f"diagnosed as {alert['cause']}")
        if alert.get("recurrences"):
            notes.append(f"fired {alert['recurrences'] + 1:,} times")
        if alert["acknowledged"]:
            notes.append("acknowledged")
        if (alert["muted_until"] or 0) > time.time():
            notes.append("muted")
        colour = _COLOURS[alert["severity"]] if is_standing(alert) else "dim"
        where = plain(f" {alert['rule']} on {alert['run']} ({alert['role']}), {', '.join(notes)}")
        lines.append(Text.assemble(f"{alert['id']} ", (alert["severity"], colour), where))
        lines.append(Text(f"  {plain(alert['message'])}"))
        if (initial := alert.get("initial")) and not alert["message"].startswith(
            initial["message"]
        ):
            lines.append(Text(f"  When it fired: {plain(initial['message'])}", "dim"))
        if alert.get("leads") and alert["last_good_step"] is not None:
            back = way_back(alert["last_good_step"], alert["checkpoint"])
            lines.append(Text(f"  {plain(back)}", "dim"))
        if ids := [plain(each["id"]) for each in alert["worst"]]:
            lines.append(Text(f"  Worst sequences: {', '.join(ids)}", "dim"))
    return lines

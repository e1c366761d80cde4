"""What the demo shows in the terminal. Every number comes from the sidecar."""

from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from rlvitals.catalog import HEADLINE
from rlvitals_service.alerts.wording import ENDINGS
from rlvitals_service.demo.client import DemoClient, Json
from rlvitals_service.demo.scenario import RANKS, DemoJob

_STEPS_PER_LINE = 10
_PROGRESS_FORMATS = {
    "reward": "reward {:.2f}",
    "k3": "k3 {:.4f}",
    "rejection_fraction": "mask rate {:.1%}",
}
_console = Console(markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str | None = None) -> None:
    _console.print(text, style=style, soft_wrap=True)


class Narrator:
    """Follows a run: a progress bar on a terminal, and lines for steps, the fault and alerts."""

    def __init__(self, client: DemoClient, job: DemoJob) -> None:
        self._client = client
        self._job = job
        self._next_step = 0
        self._alert_states: dict[Any, str] = {}
        self._causes: set[str] = set()  # Those that have been printed.
        self._outlasted_run: set[Any] = set()  # The alerts that only the run's end resolved.
        self._progress = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=_console,
            transient=True,
            disable=not _console.is_terminal,
        )
        self._task = self._progress.add_task("starting the ranks", total=job.steps)

    def __enter__(self) -> "Narrator":
        say(f"Training a tiny language model on {RANKS} ranks, as the run {self._job.run}.")
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    @property
    def alerts_resolved(self) -> bool:
        """An alert has fired, and none is firing still."""
        return set(self._alert_states.values()) == {"resolved"}

    def conclude(self) -> None:
        states = list(self._alert_states.values())
        if not states:
            say("No alert fired.", "green")
        elif firing := states.count("firing") + len(self._outlasted_run):
            say(f"The run has ended with {firing} of its {len(states)} alerts firing.", "yellow")

    def catch_up(self) -> None:
        """Print the steps and alerts that are new since the last call."""
        # Alerts are read first and printed last, so that none appears before its step.
        alerts = self._client.alerts(self._job.run)
        series = [
            self._client.points(self._job.run, metric, self._next_step, self._job.steps)
            for metric in _PROGRESS_FORMATS
        ]
        for points in zip(*series, strict=False):
            if any(point["state"] == "open" for point in points):
                break
            self._print_step(points)
        for alert in alerts:
            if alert["step"] < self._next_step:  # Rollouts can raise one before its step closes.
                self._print_alert(alert)

    def _print_step(self, points: tuple[Json, ...]) -> None:
        step = points[0]["step"]
        values = "  ".join(
            map(_format, _PROGRESS_FORMATS.values(), [point["mean"] for point in points])
        )
        if self._job.fault and step == self._job.fault.steps.start:
            say(f"The fault begins: {self._job.fault.description}.", "yellow")
        if self._job.fault and step == self._job.fault.steps.stop:
            say("The fault ends.", "yellow")
        if step % _STEPS_PER_LINE == 0 or step == self._job.steps - 1:
            say(f"step {step:3}  {values}")
        self._next_step = step + 1
        self._progress.update(self._task, completed=self._next_step, description=values)

    def _print_alert(self, alert: Json) -> None:
        printed_state = self._alert_states.get(alert["id"])
        if printed_state is None:
            first = alert.get("initial") or alert  # Later steps may have reworded it by now.
            style = "yellow" if first["severity"] == "info" else "bold red"
            say(f"Alert ({first['severity']}): {first['message']}", style)
            if f"Cause: {alert.get('cause')}." in first["message"]:
                self._causes.add(alert["cause"])
        if alert.get("cause") and alert["cause"] not in self._causes:
            self._causes.add(alert["cause"])
            say(f"Diagnosed: {alert['message']}", "bold red")
        if alert["state"] == "resolved" and printed_state != "resolved":
            which = f"the {alert['rule']} alert from step {alert['step']}"
            if ending := ENDINGS.get(alert["resolution"]):
                say(f"Ended: {which}, {ending}.", "yellow")
            else:
                say(f"Resolved: {which}.", "green")
        self._alert_states[alert["id"]] = alert["state"]
        if alert["resolution"] == "finished":
            self._outlasted_run.add(alert["id"])


def print_comparison(client: DemoClient, job: DemoJob) -> None:
    """Print each headline metric beside what averaging the micro-batches' means would log."""
    table = Table("Metric", "Steps", box=box.SIMPLE_HEAD)
    for heading in ("Pooled", "Mean of means", "Off by"):
        table.add_column(heading, justify="right")
    phases = {"healthy": range(job.fault.steps.start if job.fault else job.steps)}
    if job.fault:
        phases["fault"] = job.fault.steps
    for phase, steps in phases.items():
        for metric in HEADLINE if steps else ():
            (point,) = client.points(job.run, metric, steps[0], steps[-1], pooled=True)
            exact, naive = point["mean"], point["mean_of_means"]
            table.add_row(
                metric,
                f"{steps[0]}-{steps[-1]} ({phase})",
                _format("{:#.4g}", exact),
                _format("{:#.4g}", naive),
                _format("{:+.1%}", naive / exact - 1 if exact else None),
            )
    say("\nPooled over every token, beside the usual average of the micro-batches' means:", "bold")
    _console.print(table)


def _format(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)

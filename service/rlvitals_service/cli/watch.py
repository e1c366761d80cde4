"""`rlvitals watch`."""

import logging
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.text import plain
from rlvitals_service.cli.options import Encoding, MappedNames, Token, Url

if TYPE_CHECKING:
    from rlvitals_service.importers.following.watcher import Watcher
    from rlvitals_service.importers.name_map import NameMap

_POLL_SECONDS = 0.25
_REMEMBERED_MESSAGES = 10_000

logger = logging.getLogger(__name__)


def watch(
    path: Annotated[
        Path, typer.Argument(help="A console log, JSON Lines, CSV or a TensorBoard folder.")
    ],
    run: Annotated[
        str | None, typer.Option(help="The run's name, or which of the file's runs to take.")
    ] = None,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Forget how far the file has been read.")
    ] = False,
    url: Url = None,
    token: Token = None,
    encoding: Encoding = None,
    mapped: MappedNames = None,
) -> None:
    """Follow a trainer's log as it grows, with live alerts. Stop it with Ctrl-C."""
    from rlvitals_service.alerts.coverage import coverage
    from rlvitals_service.importers.following import journal
    from rlvitals_service.importers.following.watcher import Watcher
    from rlvitals_service.importers.input_file import InputFile
    from rlvitals_service.importers.name_map import NameMap
    from rlvitals_service.importers.rows import name_problem

    if run is not None and (problem := name_problem(run)):
        raise SetupError(f"--run: {problem}")
    client, name_map = SidecarConnection(url, token), NameMap.parse(mapped)
    _print_log_messages()
    with closing(journal.Journal(journal.default_path(path, run, client.url))) as kept:
        if from_start:
            kept.clear()
        with closing(Watcher(InputFile(path, encoding), run, name_map, client, kept)) as watcher:
            absent = "" if path.exists() else " It does not exist yet."
            print(plain(f"Following {path} for {client.url}.{absent}"), flush=True)
            _follow(watcher, _Report(watcher, name_map))
        if unsent := kept.count_unsent():
            print(f"Records not sent yet: {unsent:,}. Repeat the command to send them.")
        if not kept.state.runs:
            raise SetupError(f"{path} gave no values. `rlvitals import --dry-run` on it says why.")
        for name, watched in kept.state.runs.items():
            metrics = {role: each.metrics for role, each in watched.roles.items()}
            if problem := coverage(metrics).problem(name):
                raise SetupError(problem)


def _follow(watcher: "Watcher", report: "_Report") -> None:
    """Until a signal comes. A second one ends the process at once, which loses nothing either."""
    stop = threading.Event()

    def on_signal(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    while not stop.is_set():
        if not watcher.turn():
            report.update()
            time.sleep(_POLL_SECONDS)
    watcher.finish()
    report.update()


class _Report:
    """Says what the file holds, and again whenever that changes."""

    def __init__(self, watcher: "Watcher", name_map: "NameMap") -> None:
        self._watcher, self._name_map = watcher, name_map
        self._metrics: dict[str, dict[str, set[str]]] = {}
        self._has_said_empty = False

    def update(self) -> None:
        state = self._watcher.state
        if state.text.lines and not state.runs and not self._has_said_empty:
            self._has_said_empty = True
            print(plain(f"No steps so far. {self._watcher.problem or ''}".strip()), flush=True)
        for name, run in state.runs.items():
            metrics = {role: set(watched.metrics) for role, watched in run.roles.items()}
            if metrics != self._metrics.get(name):
                self._metrics[name] = metrics
                counts = (f"{len(names):,} metrics in {role}" for role, names in metrics.items())
                print(plain(f"{name}: {', '.join(counts)}"), flush=True)
                self._print_coverage(name, metrics)

    def _print_coverage(self, run: str, metrics: dict[str, set[str]]) -> None:
        """Only warnings, because more names may come."""
        from rlvitals_service.alerts.coverage import coverage

        found = coverage(metrics)
        for line in found.lines():
            print(line, flush=True)
        if problem := found.problem(run):
            logger.warning("%s", problem)
        progress = self._watcher.state.progress.values()
        try:
            self._name_map.check_found({name for each in progress for name in each.names})
        except SetupError as error:
            logger.warning("%s", error)


class _MessagePrinter(logging.Handler):
    """Prints a warning only once, although a reader sees some lines several times."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = plain(record.getMessage())
        if record.levelno < logging.WARNING:
            print(message, flush=True)
        elif message not in self._printed:
            if len(self._printed) >= _REMEMBERED_MESSAGES:
                self._printed.clear()
            self._printed.add(message)
            print(f"Warning: {message}", file=sys.stderr, flush=True)


def _print_log_messages() -> None:
    package = logging.getLogger("rlvitals_service")
    package.addHandler(_MessagePrinter())
    package.setLevel(logging.INFO)

"""Run the demo: start a sidecar and the ranks, follow them, and leave nothing behind."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import msgspec

from rlvitals.errors import SetupError
from rlvitals_service.demo.client import DemoClient
from rlvitals_service.demo.processes import ChildProcess, Interrupted, StopSignals, stop
from rlvitals_service.demo.scenario import RANKS, DemoJob, Fault
from rlvitals_service.demo.terminal import Narrator, print_comparison, say

_HOST = "127.0.0.1"
_WATCHABLE_STEP_SECONDS = 0.5
_POLL_SECONDS = 0.25
_START_SECONDS = 120
_ALERT_LAG_SECONDS = 5


def run_demo(
    fault: Fault | None,
    url: str | None,
    token: str | None,
    port: int,
    data_dir: Path | None,
    *,
    watched: bool,
    step_seconds: float | None = None,
    public_url: str | None = None,
) -> None:
    """Train against the sidecar at `url`, or else one of its own, on `port` and in `data_dir`.

    With `watched`, steps are slowed so that a person can follow, and its own sidecar stays up.
    `step_seconds` sets another pace, and `public_url` another address to print.

    Raises `SetupError`, or `Interrupted` if a signal comes before the training is over.
    """
    if find_spec("torch") is None:
        raise SetupError(
            "The demo needs PyTorch. In a clone of rlvitals, run: pip install '.[torch]'"
        )
    if step_seconds is None:
        step_seconds = _WATCHABLE_STEP_SECONDS if watched else 0.0
    with ExitStack() as cleanup:
        demo = _Demo(f"http://{_HOST}:{port}" if url is None else url, public_url, token, cleanup)
        try:
            if url is None:
                demo.start_sidecar(port, data_dir)
            demo.train(fault, step_seconds)
            if watched and url is None:
                demo.serve()
        except SetupError:
            demo.signals.sleep(0)  # Ctrl-C reaches the children too, and their end is no failure.
            raise


class _Demo:
    def __init__(
        self, url: str, public_url: str | None, token: str | None, cleanup: ExitStack
    ) -> None:
        self.signals = StopSignals(cleanup)
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlvitals-")))
        self.client = DemoClient(url, token)
        self.public_url = public_url or self.client.url
        # Other users can read a process's arguments, so the token goes by the environment.
        self.env = os.environ | ({"RLVITALS_TOKEN": token} if token else {})
        self.sidecars: list[ChildProcess] = []
        self.ranks: list[ChildProcess] = []
        cleanup.callback(lambda: stop(*self.sidecars))
        cleanup.callback(lambda: stop(*self.ranks))  # Runs first, so that they can close the run.

    def start_sidecar(self, port: int, data_dir: Path | None) -> None:
        command = ["rlvitals_service", "serve", "--host", _HOST, "--port", str(port)]
        if data_dir is not None:
            command.append(f"--data-dir={data_dir}")
        sidecar = ChildProcess("sidecar", command, self.folder / "sidecar.log", self.env)
        self.sidecars.append(sidecar)
        deadline = time.monotonic() + _START_SECONDS
        # Another server on the port would answer too, so also wait for ours to print its address.
        while not (self.client.url in sidecar.output and self.client.is_reachable()):
            if time.monotonic() > deadline:
                raise SetupError(f"The sidecar did not start in time.\n{sidecar.output}")
            self._wait()

    def train(self, fault: Fault | None, step_seconds: float) -> None:
        run = self.client.free_run_name()
        say(f"Watch the run live at {self.public_url}", "bold")
        job = DemoJob(run, self.client.url, str(self.folder), fault, step_seconds)
        env = self.env | {"GLOO_SOCKET_IFNAME": _loopback(), "OMP_NUM_THREADS": "1"}
        for rank in range(RANKS):
            command = ["rlvitals_service.demo.rank", str(rank), msgspec.json.encode(job).decode()]
            self.ranks.append(
                ChildProcess(f"rank {rank}", command, self.folder / f"{rank}.log", env)
            )
        with Narrator(self.client, job) as narrator:
            while any(rank.process.poll() != 0 for rank in self.ranks):
                self._wait()
                narrator.catch_up()
            deadline = time.monotonic() + _ALERT_LAG_SECONDS
            narrator.catch_up()
            while not narrator.alerts_resolved and time.monotonic() < deadline:
                self._wait()
                narrator.catch_up()
            narrator.conclude()
        print_comparison(self.client, job)

    def serve(self) -> None:
        say(f"Still serving at {self.public_url}. Press Ctrl-C to stop.", "bold")
        try:
            while True:
                self._wait()
        except Interrupted:
            return

    def _wait(self) -> None:
        """Let a moment pass, and raise if the user or a child's failure has ended the demo."""
        self.signals.sleep(_POLL_SECONDS)
        failed = [sidecar for sidecar in self.sidecars if sidecar.process.poll() is not None]
        failed += [rank for rank in self.ranks if rank.process.poll()]
        if failed:
            raise SetupError("\n".join(child.exit_report for child in failed))


def _loopback() -> str:
    """The loopback interface's name. Left alone, gloo would listen on the host's own address."""
    return "lo0" if "lo0" in {name for _, name in socket.if_nameindex()} else "lo"

"""Starting and stopping the demo's child processes, so that none of them outlives it."""

import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

_GRACE_SECONDS = 10


class Interrupted(Exception):
    """The user stopped the demo with this signal."""

    def __init__(self, number: int) -> None:
        self.number = number


class ChildProcess:
    """A Python module run as a process, with its output kept in a file."""

    def __init__(self, name: str, arguments: list[str], log: Path, env: Mapping[str, str]) -> None:
        self.name = name
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace").strip()

    @property
    def exit_report(self) -> str:
        status = self.process.returncode
        return f"The demo's {self.name} ended with status {status}.\n{self.output}"


def stop(*children: ChildProcess) -> None:
    """Ask these processes to end, together, and kill any that don't."""
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0.0, deadline - time.monotonic()))
        child.process.kill()
        child.process.wait()


class StopSignals:
    """Notes a request to stop, and raises it only from `sleep`.

    If the handler itself raised, it could do so after a child has started but before that child is
    registered for clean-up, or in the middle of the clean-up.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self._received: int | None = None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            cleanup.callback(signal.signal, number, signal.signal(number, self._note))

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        if self._received is not None:
            raise Interrupted(self._received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = number

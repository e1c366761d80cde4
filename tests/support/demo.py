"""Running the demo, and reading its alerts."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support.needs import PATIENCE, free_port

WHOLE_RUN = 5 * PATIENCE


@contextmanager
def demo(folder, *flags, port=None, token=""):
    """Start the demo in a process group of its own, which its children share."""
    if "--url" not in flags:
        flags = [*flags, "--port", str(port or free_port()), "--data-dir", str(folder / "data")]
    log = folder / "demo.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "rlvitals_service", "demo", *flags],
            stdout=output,
            stderr=output,
            env=os.environ | ({"RLVITALS_TOKEN": token} if token else {}),
            start_new_session=True,
        )
    try:
        yield process, log.read_text
        with pytest.raises(ProcessLookupError):  # The demo left no process behind.
            os.killpg(process.pid, 0)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def as_fired(alert):
    return alert["initial"]["message"]


def of_the_model(alerts):
    """A busy machine really does slow the steps down."""
    return [alert for alert in alerts if alert["rule"] != "slow_step"]


def first_and_last(alerts):
    """What each alert showed when it fired, and what it shows now."""
    return [report for alert in alerts for report in (alert["initial"], alert)]


def replayed_alerts(sidecar):
    """Unlike the live alerts, these can't lag behind the steps."""
    replay = sidecar.request("POST", "/v1/backtest", json={"run": "demo"}).json()
    return of_the_model(replay["alerts"])

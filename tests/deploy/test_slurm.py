"""The batch script, with a real sidecar and reporters on loopback and a stand-in for srun."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.files import DEPLOY
from tests.support.needs import PATIENCE, eventually, free_port

# Two tasks, and the status of the one that failed. Like srun, it ends only after them.
SRUN = """#!/usr/bin/env bash
trap : TERM
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_NUM_TASKS=2
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@"
status=$?
wait $! && exit $status
"""

TRAINER = """
import os, pathlib, sys, time
import rlvitals as rv

step, ending = int(sys.argv[1]), sys.argv[2]
rank = int(os.environ["SLURM_PROCID"])
with rv.Reporter("job") as reporter:
    reporter.log(step, {"reward": {"sum": [1, 9][rank], "count": [10, 30][rank]}})
    reporter.end_step(step)
    assert reporter.flush(60)
    pathlib.Path(f"trained-{step}-{rank}").write_text(os.environ["RLVITALS_TOKEN"])
    if ending == "hang":
        time.sleep(3600)
sys.exit(int(ending))
"""


@pytest.fixture
def sbatch(tmp_path):
    """Start the script in a process group of its own, as job 7."""
    for name in ("bin", "local disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/srun").write_text(SRUN)
    (tmp_path / "bin/srun").chmod(0o755)
    jobs = []

    def submit(*arguments, port=None):
        env = os.environ | {
            "PATH": f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_JOB_ID": "7",
            "SLURMD_NODENAME": "127.0.0.1",
            "SLURM_TMPDIR": str(tmp_path / "local disk"),
            "RLVITALS_HOST": "127.0.0.1",
            "RLVITALS_PORT": str(port or free_port()),
        }
        command = [DEPLOY / "slurm.sbatch", sys.executable, "-c", TRAINER, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        jobs.append(
            subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, **pipes)
        )
        return jobs[-1]

    yield submit
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def test_a_cancelled_and_requeued_job_keeps_its_history(sbatch, new_sidecar, tmp_path):
    keep = tmp_path / "rlvitals-7"
    first = sbatch(0, "hang")
    eventually(lambda: len(list(tmp_path.glob("trained-0-*"))) == 2)
    token = (keep / "token").read_text()
    assert len(token) == 48
    assert keep.stat().st_mode & 0o077 == (keep / "token").stat().st_mode & 0o077 == 0
    assert list((tmp_path / "local disk").glob("*/data/*"))
    os.killpg(first.pid, signal.SIGTERM)
    output = first.communicate(timeout=PATIENCE)[0]
    assert first.returncode == 143, output
    assert token not in output + (keep / "sidecar.log").read_text()

    second = sbatch(1, 3)
    output = second.communicate(timeout=PATIENCE)[0]
    assert second.returncode == 3, output
    assert (tmp_path / "trained-1-1").read_text() == token
    with pytest.raises(ProcessLookupError):
        os.killpg(second.pid, 0)
    assert list((tmp_path / "local disk").iterdir()) == []
    assert sorted(each.name for each in keep.iterdir()) == ["data", "sidecar.log", "token"]

    later = new_sidecar()
    later.data_dir = keep / "data"
    points = later.start().points("job", "reward")
    assert [(p["step"], p["state"], p["mean"]) for p in points] == [
        (0, "complete", 10 / 40),
        (1, "complete", 10 / 40),
    ]


def test_the_job_trains_when_the_sidecar_cannot_start(sbatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = sbatch(0, 0, port=taken.getsockname()[1])
        output = job.communicate(timeout=PATIENCE)[0]
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):  # The port's owner was not sent the token.
            taken.accept()
    assert job.returncode == 0, output
    assert "Can't listen" in output
    assert "trains without it" in output
    assert len(list(tmp_path.glob("trained-0-*"))) == 2
    assert list((tmp_path / "local disk").iterdir()) == []

"""Real torchrun: a rank is killed in mid-step, the job restarts, then resumes at another size."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.accidents.worker import values
from tests.support.needs import eventually, free_port

WORKER = Path(__file__).with_name("worker.py")


def pooled(steps, life, size):
    seen = {step: [v for rank in range(size) for v in values(life, rank, step)] for step in steps}
    return [(step, "complete", len(each), sum(each)) for step, each in seen.items()]


@pytest.mark.parametrize(("opened", "size", "new_size"), [("after", 2, 1), ("before", 3, 2)])
def test_restarts_and_a_new_size_give_the_right_series(
    sidecar, run, tmp_path, opened, size, new_size
):
    """`opened` says whether the reporter is made before or after the process group."""

    def torchrun(ranks, last_step):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
        command += ["--max-restarts", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        command += [WORKER, run, opened, tmp_path, last_step]
        env = os.environ | {"RLVITALS_URL": sidecar.url, "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, timeout=400)
        assert done.returncode == 0, done.stderr.decode()
        return [(p["step"], p["state"], p["count"], p["sum"]) for p in sidecar.points(run, "a")]

    def described():
        return next(each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run)

    before_the_kill = pooled(range(4), life=1, size=size)
    assert torchrun(size, last_step=10) == before_the_kill + pooled(range(4, 11), 2, size)
    # The last checkpoint is from before step 8, and this launch stops short of the one before.
    resumed = pooled(range(4, 8), 2, size) + pooled(range(8, 10), 3, new_size)
    assert torchrun(new_size, last_step=9) == before_the_kill + resumed

    eventually(lambda: described()["state"] == "finished")
    assert (described()["step"], described()["roles"][0]["world_size"]) == (9, new_size)
    eventually(lambda: all(alert["state"] == "resolved" for alert in sidecar.alerts(run=run)))

"""The examples run as their docstrings say."""

import os
import subprocess
import sys

import rlvitals as rv
from tests.support.needs import ROOT, free_port


def test_the_torchrun_loop_pools_two_ranks_and_learns(sidecar, run):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    script = [ROOT / "examples/torchrun_loop.py", run, "--steps", "12"]
    env = os.environ | {"RLVITALS_URL": sidecar.url}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(
        torchrun + rendezvous + script, env=env, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr

    rewards = sidecar.points(run, "reward")
    assert [(p["step"], p["state"], p["count"]) for p in rewards] == [
        (step, "complete", 64) for step in range(12)
    ]
    assert rewards[-1]["mean"] > 2 * rewards[0]["mean"]
    ranks = sidecar.get("/v1/series", run=run, metric="k3", by="rank")["series"]
    assert [series["labels"] for series in ranks] == [{"rank": "0"}, {"rank": "1"}]

    names = "response_length", "k3", "rejection_fraction", "approxkl", "clipfrac", "lr"
    steps = zip(*(sidecar.points(run, name) for name in names), strict=True)
    for lengths, k3, rejected, drift, clipped, lr in steps:
        assert k3["count"] == rejected["count"] == round(lengths["sum"])
        # Two updates, each over the kept tokens.
        assert drift["count"] == clipped["count"] == 2 * round(k3["count"] - rejected["sum"])
        assert lr["count"] == 1


def test_the_sweep_plot_takes_the_runs_with_its_tag(sidecar, run, tmp_path):
    for name, tags, reward in (("low", [run], 0.25), ("high", [run], 0.75), ("other", ["x"], 1.0)):
        with rv.Reporter(f"{run}-{name}", sidecar.url, tags=tags) as reporter:
            for step in range(12):
                reporter.log(step, {"reward": reward if step >= 2 else 0.0, "approxkl": 0.01})
                reporter.end_step(step)
            assert reporter.flush(60)
    picture = tmp_path / "sweep.png"
    command = [sys.executable, ROOT / "examples/plot_sweep.py", run, picture]
    env = os.environ | {"RLVITALS_URL": sidecar.url, "MPLBACKEND": "agg"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    printed = dict(line.split() for line in done.stdout.splitlines() if line.startswith(run))
    assert printed == {f"{run}-high": "0.75", f"{run}-low": "0.25"}
    assert picture.read_bytes().startswith(b"\x89PNG")

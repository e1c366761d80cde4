"""Real TRL on two processes is driven to collapse, stopped, and resumed. -s shows figures."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

from tests.support.needs import ROOT, free_port

ONSET, STEPS = 81, 130


def launch(folder, sidecar, *jobs):
    """Train each job in turn on two ranks. Return each job's outcomes, by rank."""
    command = [sys.executable, "-m", "tests.trainers.trl.collapse_job", folder, json.dumps(jobs)]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "RLVITALS_URL": sidecar.url}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    places = [os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=e, stdout=subprocess.DEVNULL) for e in places]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [
        [json.loads((folder / f"{job['name']}-{rank}.json").read_text()) for rank in "01"]
        for job in jobs
    ]


def final_mean(sidecar, run, metric):
    return mean(point["mean"] for point in sidecar.points(run, metric)[-10:])


def test_a_collapse_is_stopped_and_its_alert_names_a_healthy_checkpoint(tmp_path, sidecar, run):
    job = {"run": run, "steps": STEPS, "on_alert": "stop"}
    ((first, second),) = launch(tmp_path, sidecar, job | {"name": "ruined", "ruin_from": ONSET})
    stopped_at = first["step"]
    assert ONSET < stopped_at == second["step"] <= ONSET + 15
    assert first["weights"] == second["weights"]
    saved = tmp_path / run / f"checkpoint-{stopped_at}"
    assert all((saved / f"rng_state_{rank}.pth").exists() for rank in (0, 1))

    alerts = sidecar.alerts(run=run)
    critical = next(each for each in alerts if each["severity"] == "critical")
    assert {each["incident"] for each in alerts} == {critical["incident"]}
    (lead,) = [each for each in alerts if each["leads"]]
    assert lead["rule"] in ("approxkl", "clipfrac", "grad_norm")
    good = tmp_path / run / "checkpoint-75"
    assert Path(critical["checkpoint"]) == good
    assert str(good) in {each["checkpoint"] for each in first["alerts"] + second["alerts"]}
    ruined_entropy = sidecar.points(run, "entropy")[-1]["mean"]

    resumed, guarded, unguarded = launch(
        tmp_path,
        sidecar,
        job | {"name": "resumed", "resume": critical["checkpoint"]},
        job | {"name": "guarded", "run": f"{run}-guarded"},
        job | {"name": "unguarded", "run": f"{run}-unguarded", "on_alert": "off"},
    )
    assert [each["step"] for each in resumed + guarded] == [STEPS] * 4
    assert len({each["weights"] for each in guarded + unguarded}) == 1
    assert not [each for each in sidecar.alerts(run=run) if each["step"] > stopped_at]
    reward, entropy = (final_mean(sidecar, run, name) for name in ("reward", "entropy"))
    healthy_reward = final_mean(sidecar, f"{run}-unguarded", "reward")
    assert reward > 0.8 * healthy_reward
    assert entropy > 1 > 10 * ruined_entropy
    print(
        f"\nOnset at step {ONSET}; {lead['rule']} at {lead['step']}; critical {critical['rule']} "
        f"at {critical['step']}; stopped at {stopped_at}, with entropy {ruined_entropy:.3f}. "
        f"Resumed: reward {reward:.2f} (never ruined: {healthy_reward:.2f}), entropy {entropy:.2f}."
    )

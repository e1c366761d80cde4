import json
import random

import numpy as np
import pytest

from rlvitals_service.overview import differences, parting


def train(sidecar, run, seed, steps=80, collapse=None, reward=0.5, **fields):
    """A noisy run. Its entropy jumps at the step `collapse`, and 6 later its reward is 0."""
    rng, records = random.Random(seed), []
    for step in range(steps):
        since = -1 if collapse is None else step - collapse
        stats = {
            "reward": 0 if since >= 6 else rng.gauss(reward, 0.08),
            "entropy": rng.gauss(4 if since >= 0 else 0.5, 0.05),
            "grad_norm": rng.lognormvariate(0, 1),
            "lr": seed + 1,
        }
        records.append({"step": step, "last": True, "stats": stats})
    sidecar.push(run, *records, **fields)
    return [record["stats"]["reward"] for record in records]


def compare(sidecar, *runs):
    reply = sidecar.request("GET", "/v1/compare", fields=[("run", run) for run in runs])
    assert reply.status == 200, reply.data
    return reply.json()


def test_a_sweep_names_its_best_run_its_parting_and_what_differs(sidecar, run):
    base, seed, bad, gone = (f"{run}-{name}" for name in ("base", "seed", "bad", "gone"))
    config = {"lr": 1e-6, "seed": 1, "args": {"output_dir": "a"}}
    rewards = train(sidecar, base, 1, config=config)
    train(sidecar, seed, 2, config=config | {"seed": 2})
    train(sidecar, bad, 3, collapse=40, config=config | {"lr": 1e-4, "args": {"output_dir": "b"}})
    found = compare(sidecar, base, gone, seed, bad)
    assert (found["runs"], found["missing"]) == ([base, seed, bad], [gone])
    assert [(p["run"], p["step"], p["metric"], p["followed_by"]) for p in found["partings"]] == [
        (bad, 40, "entropy", ["reward"]),
        (seed, None, None, []),
    ]
    assert found["differences"] == [
        {"key": "lr", "values": ["1e-06", "1e-06", "0.0001"], "incidental": False},
        {"key": "seed", "values": ["1", "2", "1"], "incidental": False},
        {"key": "args.output_dir", "values": ["a", "a", "b"], "incidental": True},
    ]
    assert found["scores"][0]["values"][0]["mean"] == pytest.approx(sum(rewards[-10:]) / 10)
    assert (found["best"]["clear"], found["best"]["run"] != bad) == (False, True)
    assert compare(sidecar, bad, base)["best"]["clear"] is True
    assert sidecar.request("GET", "/v1/compare", fields={"run": gone}).status == 404

    shown = sidecar.command("show", base, gone, seed, bad, "-m", "entr*").stdout
    words = " ".join(shown.split())
    for sentence in (found["best"], *found["partings"]):
        assert sentence["message"] in words
    assert f"lr 1e-06 {base}, {seed} 0.0001 {bad}" in words
    assert f"no run named '{gone}'" in words
    assert [line.split()[0] for line in shown.splitlines()[-4:]] == ["entropy", base, seed, bad]


def test_an_evaluation_outranks_reward_in_its_own_direction(sidecar, run):
    for name, reward, perplexity in (("a", 0.9, 12), ("b", 0.2, 7)):
        train(sidecar, run + name, 0, steps=5, reward=reward)
        sidecar.step(run + name, 4, {"perplexity": perplexity}, role="eval")
    found = compare(sidecar, f"{run}a", f"{run}b")
    best, [parted] = found["best"], found["partings"]
    assert (best["run"], best["metric"], best["clear"]) == (f"{run}b", "perplexity", None)
    assert (parted["step"], "too few steps" in parted["message"]) == (None, True)
    assert found["configured"] == []


def test_each_relaunch_says_what_it_changed(sidecar, run):
    train(sidecar, run, 0, steps=9, config={"lr": 1e-4, "beta": 0, "run_name": "a"}, attempt=1)
    later = {"lr": 1e-6, "beta": 0.0, "run_name": "b", "resume": "ckpt-5"}
    sidecar.step(run, 6, {"reward": 1}, config=later, tags=["x"], attempt=2)
    found = sidecar.get("/v1/config", run=run)
    [relaunch] = found["relaunches"]
    assert (relaunch["attempt"], relaunch["first_step"], found["tags"]) == (2, 6, ["x"])
    assert [(c["key"], c["values"]) for c in relaunch["changes"] if not c["incidental"]] == [
        ("lr", ["0.0001", "1e-06"]),
        ("resume", [None, "ckpt-5"]),
    ]
    assert dict(found["settings"])["lr"] == "1e-06"
    train(sidecar, f"{run}-b", 0, steps=2, config=later)
    compared = compare(sidecar, run, f"{run}-b")
    assert (compared["differences"], compared["reconfigured"]) == ([], [run])


def test_seeds_of_one_config_need_a_wider_gap_to_part(sidecar, run):
    train(sidecar, run, 0, reward=0.4, config={"seed": 0})
    train(sidecar, f"{run}-seed", 1, reward=0.7, config={"seed": 1})
    train(sidecar, f"{run}-lr", 1, reward=0.7, config={"seed": 1, "lr": 1})
    train(sidecar, f"{run}-fell", 2, reward=0.4, collapse=50, config={"seed": 2})
    partings = compare(sidecar, run, f"{run}-seed", f"{run}-lr", f"{run}-fell")["partings"]
    assert [(p["run"].removeprefix(run), p["step"]) for p in partings] == [
        ("-lr", 0),
        ("-fell", 50),
        ("-seed", None),
    ]
    assert partings[1]["message"].endswith("No setting differs, seeds aside.")


def test_values_that_look_alike_are_told_apart():
    configs = [{"k": 1}, {"k": True}, {"k": "1"}, {"k": None}, {"k": "a "}, {"k": ""}, {}]
    [found] = differences.between(configs)
    assert found.values == ["1", "true", '"1"', "null", '"a "', '""', None]
    assert differences.between([{"k": 1}, {"k": True}])
    assert differences.between([{"k": None}, {}])


def test_a_model_or_a_data_set_is_never_folded_away():
    kept = ["model.path", "model_name", "data_dir", "rollout.name", "load", "support", "save_steps"]
    folded = ["output_dir", "trainer.experiment_name", "trainer.default_local_dir", "server_port"]
    found = differences.between([dict.fromkeys(kept + folded, 1), {}])
    assert {each.key for each in found if each.incidental} == set(folded)


@pytest.mark.parametrize("steps", [20, 100, 2000])
def test_noise_spikes_and_a_shared_trend_are_no_parting(steps):
    rng = np.random.default_rng(0)
    seeds = [
        lambda: rng.binomial(8, np.linspace(0.1, 0.8, steps)) / 8,
        lambda: rng.lognormal(size=steps),
        lambda: 1000.0 * (rng.random(steps) < 0.05),
        lambda: np.exp(np.linspace(0, 6, steps) + rng.normal(0, 0.4, steps)),
    ]
    least = parting.LeastGap(0.2)
    assert not any(parting.find(make(), make(), least) for make in seeds for _ in range(25))


def test_a_gradual_parting_is_placed_where_it_began_even_if_the_runs_meet_again():
    steps = np.arange(400.0)
    hump = np.interp(steps, [100, 160, 300, 340], [0, 1, 1, 0])
    split = parting.find(1 + hump, np.ones(400), parting.LeastGap(0.3))
    assert abs(split.onset - 100) <= 8


def test_runs_do_not_part_at_steps_where_they_still_agree():
    """A gap that jumps and then grows is fitted best by a line that starts before it."""
    gap = np.concatenate([np.zeros(40), np.linspace(0.25, 1, 12)])
    assert parting.find(2 - gap, np.full(52, 2.0), parting.LeastGap(0.25)).onset == 40


def test_show_takes_patterns_and_says_what_it_left_out(sidecar, run):
    names = [f"trl/rewards/r{n:02}" for n in range(67)]
    sidecar.step(run, 0, dict.fromkeys([*names, "a[0]", "a0", "k3"], 1))
    shown = sidecar.command("show", run, "-m", "trl/rewards/*", "-m", "a[0]", "--json").stdout
    summary = json.loads(shown)
    assert [row["metric"] for row in summary["metrics"]] == [*names, "a[0]"]
    assert summary["health"] == sidecar.get("/v1/runs", run=run)["runs"][0]["health"]
    assert "and 30 more" in " ".join(sidecar.command("show", run, "-m", "x*").stderr.split())

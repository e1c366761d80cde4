"""The verdict, the latest values and the queries of `/v1/runs`, and `rlvitals runs`."""

import json

import pytest

from tests.support.needs import eventually
from tests.support.sidecar import Sidecar

NAN = {"sum": 0, "count": 0, "nonfinite": 4}
SWEEP = {  # A learning rate, a seed, tags, the last reward and the evaluation's score.
    "qwen-sweep-seed10": (1e-6, 10, ["base"], 0.4, 0.5),
    "qwen-sweep-seed2": (1e-5, 2, ["base", "fast"], 0.9, 0.3),
    "llama,lr=3e-6": ("3e-6", 2, [], 0.6, 0.7),
}
SEED10, SEED2, LLAMA = SWEEP


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    sidecar = Sidecar(tmp_path_factory.mktemp("sweep")).start()
    sidecar.step("died", 3, {"k3": 0.001}, started=1)
    sidecar.push("died", started=1, error="OOM")
    for name, (lr, seed, tags, reward, score) in SWEEP.items():
        config = {"optim": {"lr": lr}, "seed": seed, "model": f"org/{name[:4].upper()}-7B"}
        sidecar.step(name, 1, {"reward": 0.1, "k3": 0.002}, config=config, tags=tags)
        sidecar.step(name, 5, {"accuracy": score}, role="eval", closed=True)
        sidecar.step(name, 30, {"reward": reward}, closed=name == LLAMA)
    yield sidecar
    sidecar.stop()


def names(sidecar, *query):
    reply = sidecar.request("GET", "/v1/runs", fields=query).json()
    return [run["run"] for run in reply["runs"]]


def test_several_runs_and_their_alerts_come_in_one_request(sweep):
    chosen = [("run", name) for name in (SEED10, "deleted", "died", SEED10)]
    assert names(sweep, *chosen) == [SEED10, "died"]
    assert names(sweep, *chosen, ("sort", "health")) == ["died", SEED10]
    alerts = sweep.request("GET", "/v1/alerts", fields=chosen).json()["alerts"]
    assert [alert["run"] for alert in alerts] == ["died"]
    assert sweep.request("GET", "/v1/runs", fields=[("run", "a"), ("run", "b")]).status == 404
    assert sweep.request("GET", "/v1/runs", fields=[("run", SEED2), ("run", "")]).status == 422


def test_without_parameters_it_is_every_run_with_the_latest_heard_first(sweep):
    reply = sweep.get("/v1/runs")
    assert list(reply) == ["runs"]
    assert [(run["run"], run["health"]) for run in reply["runs"]] == [
        (LLAMA, "finished"),
        (SEED2, "healthy"),
        (SEED10, "healthy"),
        ("died", "critical"),
    ]
    run = reply["runs"][1]
    assert sweep.get("/v1/runs", run=SEED2) == {"runs": [run]}
    assert (run["config"]["optim.lr"], run["tags"]) == (1e-5, ["base", "fast"])
    latest = {name: (v["mean"], v["step"], v["old"]) for name, v in run["latest"].items()}
    assert latest == {
        "reward": (0.9, 30, False),
        "eval:accuracy": (0.3, 5, False),
        "k3": (0.002, 1, True),
    }


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ([("sort", "health")], ["died", SEED2, SEED10, LLAMA]),
        ([("sort", "-reward")], [SEED2, LLAMA, SEED10, "died"]),
        ([("sort", "trainer:reward")], [SEED10, LLAMA, SEED2, "died"]),
        ([("sort", "-eval:accuracy"), ("limit", 1), ("offset", 1)], [SEED10]),
        ([("sort", "lr")], [SEED10, LLAMA, SEED2, "died"]),
        ([("sort", "run")], ["died", LLAMA, SEED2, SEED10]),
        ([("search", "QWEN seed2 ")], [SEED2]),
        ([("search", "llam-7b")], [LLAMA]),
        ([("search", "llama,lr=3e-6")], [LLAMA]),
        ([("search", "seed=2 reward > 0.7")], [SEED2]),
        ([("search", "critical")], ["died"]),
        ([("health", "critical"), ("health", "finished")], [LLAMA, "died"]),
        ([("tag", "base"), ("tag", "fast")], [SEED2]),
        ([("where", "config.optim.lr<=0.000003"), ("where", "seed!=10")], [LLAMA]),
        ([("where", "model=org/qwen-7b"), ("run", SEED10)], [SEED10]),
        ([("where", "model>1")], []),
    ],
)
def test_queries(sweep, query, expected):
    assert names(sweep, *query) == expected


def test_a_reply_counts_the_runs_and_names_what_no_run_has(sweep):
    reply = sweep.get("/v1/runs", health="healthy", limit=1, column="lr", sort="rewrd", brief=True)
    [run] = reply.pop("runs")
    assert (run["config"], run["latest"]) == ({"optim.lr": 1e-5}, {})
    assert reply == {
        "total": 2,
        "counts": {"critical": 1, "healthy": 2, "finished": 1},
        "attention": 1,
        "columns": ["config.optim.lr"],
        "notes": ["No run has 'rewrd'. Try 'reward'."],
    }
    for field, value in (("where", "reward"), ("health", "fine"), ("limit", -1)):
        refused = sweep.request("GET", "/v1/runs", fields={field: value})
        assert (refused.status, refused.json()["field"].split(".")[0]) == (422, field)
    columns = sweep.get("/v1/runs/columns")
    assert columns["metrics"] == ["eval:accuracy", "k3", "reward"]
    assert columns["varying"] == ["config.model", "config.optim.lr", "config.seed"]


def test_the_command_has_the_same_filters_and_verdict(sweep):
    lines = sweep.command("runs").stdout.splitlines()
    assert (lines[1].split()[:3], lines[-1]) == (["died", "critical", "3"], "died raised OOM")
    words = ["qwen", "--tag", "base", "--health", "healthy", "--sort", "-reward", "-n", "1"]
    shown = " ".join(sweep.command("runs", *words, "-c", "seed", "-c", "k3").stdout.split())
    assert f"{SEED2} healthy 30 1 of 1 2 0.002 (old: step 1)" in shown
    assert shown.endswith("and 1 more")
    listed = json.loads(sweep.command("runs", "--where", "reward<0.5", "--json").stdout)
    assert [run["run"] for run in listed["runs"]] == [SEED10]


def test_the_index_follows_silence_alerts_and_deletion(tmp_path):
    """No sender here has heartbeats, so no alert tells of the ranks that stop."""
    sidecar = Sidecar(tmp_path, "--step-timeout", 1).start()
    try:
        for run in ("one-rank", "only-eval", "quiet"):
            for rank in (0, 1):
                sidecar.step(run, 0, {"a": 1}, rank=rank, world_size=2)

        def verdicts(health):
            sidecar.step("one-rank", 1, {"a": 1}, rank=0, world_size=2)
            sidecar.step("only-eval", 0, {"score": 1}, role="eval")
            runs = sidecar.get("/v1/runs", health=health)["runs"]
            return {run["run"]: run["health_reason"] for run in runs}

        warnings = {
            "one-rank": "Rank 1 stopped reporting, while the run goes on.",
            "only-eval": "The role 'trainer' stopped reporting, while another goes on.",
        }
        eventually(lambda: verdicts("warning") == warnings)
        quiet = "It stopped reporting without closing."
        eventually(lambda: verdicts("unknown").get("quiet") == quiet)

        sidecar.step("nan", 0, {"a": NAN})
        [alert] = sidecar.alerts(run="nan")
        assert names(sidecar, ("sort", "health"))[0] == "nan"
        sidecar.request("POST", f"/v1/alerts/{alert['id']}/acknowledge")
        assert names(sidecar, ("sort", "health"))[0] != "nan"
        sidecar.push("nan", closed=True)
        eventually(lambda: verdicts("warning").get("nan") == "It finished with 1 alert firing.")
        sidecar.request("DELETE", "/v1/runs?run=only-eval")
        assert "eval:score" not in sidecar.get("/v1/runs/columns")["metrics"]
        assert sidecar.get("/v1/runs", limit=0)["total"] == 3
    finally:
        sidecar.stop()

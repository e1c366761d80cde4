"""`rv.Client` against a real sidecar."""

import math
import sys

import pytest

import rlvitals as rv
from rlvitals.client import reader
from rlvitals.errors import SetupError
from tests.support.needs import free_port


@pytest.fixture
def client(sidecar):
    return rv.Client(sidecar.url)


def test_a_frame_has_pooled_means_from_the_trainer_or_the_driver(sidecar, client, run):
    other = f"{run} & co/é"
    for step in (1, 2):
        sidecar.step(run, step, {"k3": {"sum": step, "count": 10}}, rank=0, world_size=2)
        sidecar.step(run, step, {"k3": {"sum": 9, "count": 30}}, rank=1, world_size=2)
    sidecar.step(run, 3, {"k3": {"sum": 5, "count": 10}}, rank=0, world_size=2)  # Still open.
    sidecar.step(run, 2, {"reward": {"sum": 3, "count": 4}}, role="driver")
    sidecar.step(run, 2, {"reward": {"sum": 1, "count": 4}}, role="eval")
    sidecar.step(other, 7, {"reward": {"sum": 1, "count": 2}})

    listed = next(each for each in client.runs() if each["run"] == other)
    table = client.frame([run, listed, run], ["k3", "reward"])
    assert list(table.columns) == ["run", "step", "k3", "reward"]
    assert table.fillna(-1).to_numpy().tolist() == [
        [run, 1, 10 / 40, -1],
        [run, 2, 11 / 40, 3 / 4],
        [other, 7, -1, 1 / 2],
    ]
    assert client.frame(run, "reward", role="eval")["reward"].tolist() == [1 / 4]
    assert list(client.frame([], "k3").columns) == ["run", "step", "k3"]

    by_rank = client.series(run, "k3", by="rank", first_step=2, last_step=2)
    assert [(each["labels"], each["points"][0]["mean"]) for each in by_rank] == [
        ({"rank": "0"}, 2 / 10),
        ({"rank": "1"}, 9 / 30),
    ]
    assert client.series(run, "reward")[0]["points"][0]["mean"] == 3 / 4


def test_mistakes_name_their_cure(sidecar, client, run, monkeypatch):
    sidecar.step(run, 1, {"reward": {"sum": 1, "count": 2}})
    sidecar.step(run, 1, {"accuracy": {"sum": 1, "count": 2}}, role="eval")
    for metric, cure in [
        ("rewards", "Did you mean 'reward'"),
        ("accuracy", "Ask with role='eval'"),
        ("step", "with series"),
    ]:
        with pytest.raises(SetupError, match=cure):
            client.frame([run], [metric])
    with pytest.raises(SetupError, match="no run named 'no such run'"):
        client.series("no such run", "reward")
    monkeypatch.setenv("RLVITALS_URL", f"127.0.0.1:{free_port()}")
    with pytest.raises(SetupError, match=r"Can't reach the sidecar.* give url="):
        rv.Client().runs()
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="`pandas` extra"):
        client.frame([run], ["reward"])


def test_rollouts_are_read_over_pages_and_alerts_by_run(
    sidecar, client, run, monkeypatch, tmp_path
):
    monkeypatch.setattr(reader, "_ROLLOUTS_PER_REQUEST", 2)
    logp = [[-1.0 - row, -2.0] for row in range(5)]
    labels = {"env": ["math", "code", "math", "math", "code"]}
    batch = rv.Rollouts(logp, logp, [[1, 1]] * 5, rewards=[0, 1, 2, 3, 4], labels=labels)
    with rv.Reporter(run, url=sidecar.url, spool_dir=tmp_path) as reporter:
        reporter.log(1, batch)
        reporter.log(1, {"loss": math.nan})
        reporter.end_step(1)

    assert [each["logp"] for each in client.rollouts(run, order="reward_low")] == logp
    best = client.rollouts(run, order="reward_high", limit=3)
    assert [each["reward"] for each in best] == [4, 3, 2]
    code = client.rollouts(run, slices={"env": "code"}, order="reward_low")
    assert [each["reward"] for each in code] == [1, 4]
    assert client.rollouts(run, first_step=2) == []
    sidecar.alerts(run=run)
    assert "nonfinite" in [each["rule"] for each in client.alerts(run)]

import pytest


def rate(rejected):
    return {"sum": rejected, "count": 1000}


def launch(sidecar, run, steps, bad, **sender):
    def stats(step):
        seq, token = (rate(600), rate(10)) if step in bad else (rate(10), rate(10))
        return {
            "rejection_fraction": rate(610 if step in bad else 20),
            "rejection_fraction/geo_ratio": token,
            "rejection_fraction/seq_mean_k3": seq,
            "k3": 0.001,
            "lr": 1e-6,
        }

    sidecar.push(run, *({"step": s, "last": True, "stats": stats(s)} for s in steps), **sender)


def test_an_alert_says_where_its_evidence_is_and_follows_a_rollback(sidecar, run):
    sidecar.step(run, 50, {"reward": 1}, role="driver", attempt=7)
    launch(sidecar, run, range(200), bad=range(50, 150))
    [alert] = sidecar.alerts(run=run)
    assert 150 <= alert["resolved_step"] < 180
    window = {
        "drawn": {"from": 10, "to": alert["resolved_step"] + 20},
        "focus": {"from": 50, "to": alert["step"]},
        "before": {"from": 10, "to": 49},
        "earlier": {},
        "criterion": "seq_mean_k3",
        "worse": "higher",
        "related": [{"role": "trainer", "metric": "k3"}],
    }
    assert alert["window"] == window

    launch(sidecar, run, range(45, 48), bad=(), attempt=1)
    [alert] = sidecar.alerts(run=run)
    assert alert["window"]["earlier"] == {
        "trainer": {"attempt": 0, "launch": None, "last_step": 199, "redone_from": 45}
    }
    sidecar.step(run, 45, {"reward": 0}, role="driver", attempt=8)
    [alert] = sidecar.alerts(run=run)
    assert alert["window"]["earlier"]["driver"] == {
        "attempt": 7,
        "launch": None,
        "last_step": 50,
        "redone_from": 45,
    }


def test_an_alert_that_goes_on_in_a_relaunch_is_read_from_the_steps_that_count(sidecar, run):
    launch(sidecar, run, range(70), bad=range(50, 70))
    sidecar.alerts(run=run)
    launch(sidecar, run, range(60, 100), bad=range(60, 65), attempt=1)
    [alert] = sidecar.alerts(run=run)
    assert (alert["attempt"], alert["resolution"]) == (0, "recovered")
    assert alert["window"]["earlier"] == {}


@pytest.mark.parametrize("relaunched", [1000.0, 2000.0], ids=["same process", "new process"])
def test_a_launch_is_read_back_after_another_redid_it_in_the_same_attempt(sidecar, run, relaunched):
    def both_ranks(steps, bad, started):
        for rank in range(2):
            sender = {"rank": rank, "world_size": 2, "started": started, "attempt": 3}
            launch(sidecar, run, steps, bad, **sender)

    both_ranks(range(60), range(50, 60), 1000.0)
    sidecar.alerts(run=run)
    both_ranks(range(45, 70), (), relaunched)
    [alert] = sidecar.alerts(run=run)
    assert alert["window"]["earlier"] == {
        "trainer": {"attempt": 3, "launch": 0, "last_step": 59, "redone_from": 45}
    }

    def read(**query):
        points = sidecar.points(run, "rejection_fraction", **{"from": 49}, **query)
        return [(point["mean"], point["count"], point["state"]) for point in points]

    good, bad = (0.02, 2000, "complete"), (0.61, 2000, "complete")
    assert read(attempt=3, launch=0) == [good] + 10 * [bad]
    assert read(attempt=3, launch=1) == read() == 21 * [good]
    exported = sidecar.get("/v1/export", run=run, attempt=3, launch=0)
    assert ",55,complete,rejection_fraction,2000,1220.0," in exported
    assert sidecar.request("GET", "/v1/detail", fields={"run": run, "launch": 0}).status == 422

"""What `/v1/series` says beside the points: the latest value, smoothing, gaps and rollbacks."""

import pytest


def push(sidecar, run, values, **fields):
    records = [{"step": n, "last": True, "stats": {"a": a}} for n, a in values.items()]
    sidecar.push(run, *records, **fields)


def read(sidecar, run, **query):
    [found] = sidecar.get("/v1/series", run=run, metric="a", **query)["series"]
    return found


def test_the_latest_value_and_smoothing_do_not_depend_on_pooling_or_bounds(sidecar, run):
    push(sidecar, run, dict.fromkeys(range(999), 0.002) | {3: 1e30, 999: 0.05})
    sidecar.push(run, {"step": 1000, "stats": {"a": 7}})  # It stays open.
    for query in ({}, {"points": 1}, {"points": 60}, {"bucket": 64}, {"from": 999}):
        latest = read(sidecar, run, smooth=5, **query)["latest"]
        assert (latest["step"], latest["mean"], latest["count"]) == (999, 0.05, 1)
        assert latest["smoothed"] == pytest.approx((4 * 0.002 + 0.05) / 5, rel=1e-12)
    assert read(sidecar, run, **{"from": 1000})["latest"]["state"] == "open"
    assert "smoothed" not in read(sidecar, run)["latest"]


def test_each_pooled_point_is_smoothed_over_real_steps(sidecar, run):
    steps = {n: {"mean": n * n % 17, "count": 1 + n % 5} for n in range(300) if n % 7}
    push(sidecar, run, steps)
    points = read(sidecar, run, smooth=20, bucket=8, **{"from": 100})["points"]
    assert [point["first_step"] // 8 for point in points] == list(range(12, 38))
    for point in points:
        last = [steps[n] for n in steps if point["step"] - 20 < n <= point["step"]]
        mean = sum(s["mean"] * s["count"] for s in last) / sum(s["count"] for s in last)
        assert point["smoothed"] == pytest.approx(mean, rel=1e-12)


@pytest.mark.parametrize(
    ("steps", "query", "gaps"),
    [
        ([0, 1, 2, 4, 5, 50, 51], {}, [[3, 3], [6, 49]]),
        ([0, 1, *range(50, 501, 50), 523], {}, []),
        ([0, 50, 100, 200, 250], {}, [[101, 199]]),
        ([*range(20), *range(20, 200, 10)], {}, []),
        ([*range(100), *range(101, 333), *range(600, 900)], {"points": 20}, [[333, 599]]),
    ],
    ids=["missing", "evaluation", "missed evaluation", "logs less often", "pooled"],
)
def test_a_gap_is_where_a_metric_was_due(sidecar, run, steps, query, gaps):
    push(sidecar, run, dict.fromkeys(steps, 1))
    found = read(sidecar, run, **query)
    assert found["gaps"] == gaps
    assert len(found["points"]) <= query.get("points", len(steps))
    assert sum(point["count"] for point in found["points"]) == len(steps)


def test_steps_that_were_rolled_back_are_named_until_they_are_done_again(sidecar, run):
    def reach(**query):
        reply = sidecar.get("/v1/series", run=run, metric="a", **query)
        return [list(reply.get(field, {}).values()) for field in ("reported", "rolled_back")]

    push(sidecar, run, dict.fromkeys(range(1, 10), 1))
    push(sidecar, run, {4: 2, 5: 2}, attempt=1)
    assert reach() == [[1, 5], [6, 9]]
    assert reach(**{"from": 7, "to": 8}) == [[1, 5], [7, 8]]
    assert (reach(to=5), reach(attempt=0)) == ([[1, 5], []], [[1, 9], []])
    push(sidecar, run, dict.fromkeys(range(6, 10), 2), attempt=1)
    assert reach() == [[1, 9], []]


@pytest.mark.parametrize("query", ["smooth=0", "smooth=1001", "bucket=0", "bucket=2&points=2"])
def test_bad_pooling_is_refused(sidecar, run, query):
    push(sidecar, run, {0: 1})
    reply = sidecar.request("GET", f"/v1/series?run={run}&metric=a&{query}")
    assert (reply.status // 100, reply.json()["field"]) == (4, query.split("=")[0])

"""Long series: blocks, windows and pooled points."""

import numpy as np
import pytest

from rlvitals_service.store import blocks, streams

STEPS = 700


@pytest.fixture
def values(store):
    """Each step's observations. They are far from zero, where a careless variance fails."""
    rng = np.random.default_rng(0)
    drawn = [1e6 + rng.normal(size=rng.integers(1, 9)) for _ in range(STEPS)]
    records = [
        {"step": 3 * index, "last": True, "stats": {"a": _stat(each)}}
        for index, each in enumerate(drawn)
    ]
    store.push(*records)
    return drawn


def _stat(x):
    return {"sum": x.sum(), "count": len(x), "m2": x.var() * len(x), "min": x.min(), "max": x.max()}


def _gaps(store):
    with store.database.read() as tx:
        return blocks.gaps(tx, streams.find(tx, "r", "trainer").id, 0, 3 * STEPS)


def test_packing_changes_no_point(store, values):
    before = store.points("a"), store.points("a", first=100, last=1599)
    store.pack()
    assert _gaps(store) == [(3 * 511 + 1, 3 * STEPS)]
    assert (store.points("a"), store.points("a", first=100, last=1599)) == before
    assert [point["step"] for point in before[1]] == list(range(102, 1600, 3))


def test_a_late_record_or_a_rollback_reaches_packed_steps(store, values):
    store.pack()
    store.step(30, {"a": 0})
    store.step(31, {"a": 4})
    store.step(900, {"a": 8}, attempt=1)
    for _ in ("before packing again", "after"):
        counts = store.column("count")
        assert (counts[30], counts[31], counts[900]) == (len(values[10]) + 1, 1, 1)
        assert max(counts) == 900
        store.pack()
    assert _gaps(store)[0][0] > 31


def test_points_pool_neighbouring_steps_exactly(store, values):
    store.pack()
    points = store.points("a", limit=9)
    assert len(points) == 9
    assert sum(point["count"] for point in points) == sum(map(len, values))
    for point in points:
        steps = values[point["first_step"] // 3 : point["step"] // 3 + 1]
        everything, means = np.concatenate(steps), [each.mean() for each in steps]
        assert point["mean"] == pytest.approx(everything.mean(), rel=1e-14)
        assert point["variance"] == pytest.approx(everything.var(), rel=1e-8)
        assert (point["min"], point["max"]) == (everything.min(), everything.max())
        assert (point["lowest_mean"], point["highest_mean"]) == (min(means), max(means))
        assert point["mean_of_means"] == pytest.approx(np.mean(means), rel=1e-14)


def test_an_empty_step_has_no_mean_and_spoils_no_neighbour(store):
    store.step(1, {"a": {"count": 0, "nonfinite": 2}})
    store.step(2, {"a": 5})
    assert store.column("mean") == {1: None, 2: 5}
    [point] = store.points("a", limit=1)
    fields = ("mean", "variance", "min", "mean_of_means", "nonfinite", "lowest_mean")
    assert [point[field] for field in fields] == [5, 0, 5, 5, 2, 5]

"""When steps close, and what they hold."""

import pytest


def test_ranks_pool_by_count_and_keep_their_extremes(store):
    store.step(1, {"len": {"sum": 30, "count": 2, "min": 10, "max": 20}}, rank=0, world_size=2)
    store.step(1, {"len": {"sum": 300, "count": 3, "min": 50, "max": 200}}, rank=1, world_size=2)
    [point] = store.points("len")
    assert (point["mean"], point["min"], point["max"]) == (66, 10, 200)
    assert (point["mean_of_means"], point["variance"]) == ((15 + 100) / 2, None)


def test_ranks_may_send_different_metrics(store):
    store.step(1, {"a": 1, "b": 4}, rank=0, world_size=2)
    assert store.column("state") == {1: "open"}
    store.step(1, {"c": 9, "a": 3}, rank=1, world_size=2)
    found = [store.points(name)[0] for name in "abc"]
    assert [(p["state"], p["mean"], p["count"]) for p in found] == [
        ("complete", 2, 2),
        ("complete", 4, 1),
        ("complete", 9, 1),
    ]


def test_last_finishes_earlier_steps_even_for_a_rank_that_skipped_them(store):
    store.step(1, {"a": 1}, last=False, rank=0, world_size=2)
    store.step(2, {"a": 1}, rank=0, world_size=2)
    store.step(2, {"a": 1}, rank=1, world_size=2)
    assert store.column("state") == {1: "complete", 2: "complete"}


def test_a_sender_that_never_says_last_finishes_by_moving_on_or_closing(store):
    store.step(1, {"a": 1}, last=False)
    store.step(2, {"a": 1}, last=False)
    assert store.column("state") == {1: "complete", 2: "open"}
    store.push(closed=True)
    store.push()
    assert store.column("state") == {1: "complete", 2: "complete"}


def test_logging_ahead_closes_nothing_early(store):
    store.step(4, {"a": 1})
    store.step(7, {"reward": 1}, last=False)
    store.step(5, {"a": 1}, last=False)
    assert store.column("state")[5] == "open"
    store.step(5, {"a": 3})
    assert store.column("mean")[5] == 2
    assert store.log() == [("closed", 4), ("closed", 5)]


def test_a_step_is_partial_after_the_timeout_and_a_late_record_amends_it(store):
    store.step(1, {"a": 1}, rank=0, world_size=2)
    store.wait(119)
    store.push(rank=1, world_size=2)
    assert store.column("state") == {1: "open"}
    store.wait(2)
    assert store.column("state") == {1: "partial"}
    store.step(1, {"a": 5}, rank=1, world_size=2)
    assert (store.column("state"), store.column("mean")) == ({1: "complete"}, {1: 3})
    assert store.log() == [("closed", 1), ("amended", 1)]
    assert store.totals().tallies["a"].positive == 6


def test_heartbeats_keep_a_long_step_open_until_all_fall_silent(store):
    store.step(1, {"a": 1}, last=False)
    for _ in range(5):
        store.wait(100)
        store.push()
    assert store.column("state") == {1: "open"}
    store.wait(121)
    assert store.column("state") == {1: "partial"}


def test_slices_partition_the_total(store):
    slices = [{"env": "math", "update": 1}, {"env": "code", "update": 1.0}, {"update": 10}, {}]
    store.push(*({"step": 1, "slice": s, "stats": {"a": 2**i}} for i, s in enumerate(slices)))
    for state in ("open", "complete"):
        assert (store.column("sum"), store.column("state")) == ({1: 15}, {1: state})
        sums = lambda by: [(s["labels"], s["points"][0]["sum"]) for s in store.series("a", by=by)]  # noqa: E731
        assert sums("env") == [({}, 12), ({"env": "code"}, 2), ({"env": "math"}, 1)]
        assert sums("update") == [({}, 8), ({"update": "1"}, 3), ({"update": "10"}, 4)]
        assert sums("rank") == [({"rank": "0"}, 15)]
        assert sums("other") == [({}, 15)]
        store.step(1, {})


def test_roles_are_separate_streams(store):
    store.step(1, {"a": 1}, world_size=2, attempt=5)
    store.step(1, {"a": 7}, role="driver", attempt=9)
    assert (store.column("state"), store.column("mean")) == ({1: "open"}, {1: 1})
    assert store.column("state", role="driver") == {1: "complete"}


def test_a_repeat_changes_nothing_and_a_record_without_seq_is_never_one(store):
    record = {"seq": 3, "step": 1, "stats": {"a": 1}}
    reply = store.push(record, record, started=1.5)
    assert (reply.accepted, reply.duplicates) == (1, 1)
    store.reopen()
    assert store.push(record, started=1.5).duplicates == 1
    assert store.push(record, started=1.5, attempt=2).duplicates == 1
    assert store.push(record | {"seq": 2}, started=1.5).accepted == 1
    assert store.push(*[{"step": 1, "stats": {"a": 1}}] * 2, started=1.5).accepted == 2
    assert store.column("count") == {1: 4}


def test_effective_sample_size_is_derived_after_pooling(store):
    # Each rank's weights are all equal, so each alone would have an effective sample size of 1.
    for rank, weight in enumerate((1, 3)):
        store.step(1, {"is_weight": {"mean": weight, "count": 5, "m2": 0}}, rank=rank, world_size=2)
    assert store.column("mean", "effective_sample_size") == {1: pytest.approx(20**2 / 50 / 10)}
    assert store.column("mean", "is_weight_chi2") == {1: pytest.approx(1 / 4)}


def test_a_slice_labels_only_what_a_breakdown_left_unlabelled(store):
    parts = {"math": {"sum": 1, "count": 1}, "": {"sum": 2, "count": 1}}
    stat = {"sum": 3, "count": 2, "by": {"env": parts}}
    store.push({"step": 1, "slice": {"env": "code"}, "stats": {"a": stat}})
    found = {s["labels"]["env"]: s["points"][0]["sum"] for s in store.series("a", by="env")}
    assert found == {"code": 2, "math": 1}


def test_absurd_numbers_break_nothing(store):
    store.push(*[{"step": 1, "last": True, "stats": {"a": {"sum": 1, "count": 2**53}}}] * 2049)
    store.step(2, {"b": 1e308})
    store.step(3, {"b": 1e308})
    assert store.column("state") == {1: "complete"}
    assert (store.totals().tallies["b"].positive, store.totals().tallies["b"].nonfinite) == (0, 2)

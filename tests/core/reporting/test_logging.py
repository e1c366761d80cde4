"""What `log` accepts, and what the sidecar makes of it."""

import copy
import gc
import logging
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

import rlvitals as rv
from rlvitals import wire
from rlvitals.readings import Readings
from rlvitals.reporting import pipeline
from rlvitals_service.intake import limits
from tests.core.reporting.stub import each_once, log_steps, means
from tests.support.needs import PATIENCE


class HeldPart:
    """Statistics on a device that is still busy. The reporter's thread waits on it."""

    nbytes = 1000

    def __init__(self):
        self.reading, self.ready = threading.Event(), threading.Event()

    def read(self):
        self.reading.set()
        assert self.ready.wait(PATIENCE)
        return Readings({"held": rv.Summary(1, 1.0)})


def hold(reporter):
    """Keep whatever is logged next in the queue, until `.ready` is set."""
    part = HeldPart()
    reporter.log(0, rv.Stats(part))
    reporter.flush(0)
    assert part.reading.wait(PATIENCE)
    return part


def test_micro_batches_merge_into_one_record_and_keep_their_mean_of_means(new_reporter, stub):
    reporter = new_reporter(stub.url)
    part = hold(reporter)
    reporter.log(1, {"a": {"mean": 1, "count": 4}}, {"env": "math"})
    reporter.log(1, {"a": 9}, {"env": "code"})
    reporter.log(1, {"a": {"mean": 3, "count": 2}}, {"env": "math"})
    reporter.end_step(1)
    part.ready.set()
    assert reporter.flush(30)
    _, math, code = stub.records
    assert math["stats"] == {"a": {"count": 6, "sum": 10, "batches": 2, "mean_sum": 4}}
    assert (math["slice"], math.get("last")) == ({"env": "math"}, None)
    assert (code["stats"], code["last"]) == ({"a": 9}, True)
    assert [record["seq"] for record in stub.records] == [0, 1, 2]
    assert all(record["time"] >= stub.accepted[0]["started"] for record in stub.records)


def test_stats_pool_over_micro_batches_and_ranks(new_reporter, sidecar, run):
    ranks = [new_reporter(sidecar.url, rank=rank, world_size=2) for rank in (0, 1)]
    ranks[0].log(0, rv.measure({"a": torch.ones(3)}))
    ranks[0].log(0, rv.measure({"a": torch.ones(1)}))
    ranks[1].log(0, rv.measure({"a": torch.full((2,), 3.0)}).summaries())
    for reporter in ranks:
        reporter.end_step(0)
        assert reporter.flush(30)
    [point] = sidecar.points(run, "a")
    assert (point["state"], point["count"], point["min"], point["max"]) == ("complete", 6, 1, 3)
    assert point["mean"] == pytest.approx(10 / 6)
    assert point["mean_of_means"] == pytest.approx((1 + 1 + 3) / 3)
    assert point["variance"] == pytest.approx(22 / 6 - (10 / 6) ** 2)


def test_slices_partition_a_step(new_reporter, sidecar, run):
    with new_reporter(sidecar.url) as reporter:
        reporter.log(0, {"a": 1}, slice={"update": np.int64(0)})
        reporter.log(0, {"a": 5}, slice={"update": torch.tensor(1.0)})
        reporter.end_step(0)
        assert reporter.flush(30)
    series = sidecar.get("/v1/series", run=run, metric="a", by="update")["series"]
    assert {s["labels"]["update"]: s["points"][0]["mean"] for s in series} == {"0": 1, "1": 5}
    assert means(sidecar, run) == [(0, 3, 2)]


def test_a_log_for_a_later_step_does_not_close_the_current_one(new_reporter, sidecar, run):
    reporter = new_reporter(sidecar.url)
    log_steps(reporter, [4])
    reporter.log(7, {"reward": 1})
    reporter.log(5, {"a": 5})
    assert reporter.flush(30)
    assert [point["state"] for point in sidecar.points(run, "a")] == ["complete", "open"]
    reporter.log(7, {"reward": 1})
    reporter.end_step(5)
    assert reporter.flush(30)
    assert [point["state"] for point in sidecar.points(run, "a")] == ["complete", "complete"]
    assert [point["state"] for point in sidecar.points(run, "reward")] == ["open"]


@pytest.mark.parametrize("step", [7.0, np.int32(7), np.float64(7), np.array(7), torch.tensor([7])])
def test_scalars_of_any_library_are_numbers(new_reporter, stub, warned, step):
    reporter = new_reporter(stub.url)
    half = [np.float16(0.5), np.array([0.5]), torch.tensor(0.5, dtype=torch.bfloat16)]
    stats = {f"half{index}": value for index, value in enumerate(half)}
    pair = {"sum": torch.tensor(3.0), "count": torch.ones(2).sum()}
    summary = rv.Summary(np.int64(2), np.float32(3))
    reporter.log(step, {**stats, "yes": np.True_, np.str_("pair"): pair, "summary": summary})
    assert reporter.flush(30)
    [record] = stub.records
    pairs = dict.fromkeys(["pair", "summary"], {"count": 2, "sum": 3})  # noqa: RUF024
    assert (record["step"], warned()) == (7, [])
    assert record["stats"] == {"half0": 0.5, "half1": 0.5, "half2": 0.5, "yes": 1, **pairs}


def test_nonfinite_values_are_counted_apart(new_reporter, sidecar, run):
    reporter = new_reporter(sidecar.url)
    for value in (float("nan"), torch.tensor(float("inf")), {"sum": "-Infinity", "count": 4}, 2):
        reporter.log(0, {"a": value})
    assert reporter.flush(30)
    [point] = sidecar.points(run, "a")
    assert (point["mean"], point["count"], point["nonfinite"]) == (2, 1, 6)


def test_derived_metrics_are_left_to_the_sidecar(new_reporter, stub):
    reporter = new_reporter(stub.url)
    summaries = rv.measure({"is_weight": torch.tensor([1.0, 3.0])}).summaries()
    reporter.log(0, summaries)
    reporter.log(1, {"effective_sample_size": summaries["effective_sample_size"]})
    assert reporter.flush(30)
    assert [list(r["stats"]) for r in stub.records] == [["is_weight"], ["effective_sample_size"]]


def test_changing_the_arguments_afterwards_changes_nothing(new_reporter, stub):
    reporter = new_reporter(stub.url)
    part = hold(reporter)
    step, tensor, array, labels = torch.tensor(3), torch.tensor(1.0), np.array(2.0), {"env": "a"}
    flat, pairs = {"x": 1.0}, {"y": {"sum": 6, "count": 2}}
    nested = {"tensor": tensor, "array": array, "pair": {"sum": 6, "count": 2}}
    reporter.log(step, flat, labels)
    reporter.log(step, pairs, labels)
    reporter.log(step, nested, labels)
    step += 1
    tensor += 1
    array += 1
    flat["x"] = pairs["y"]["sum"] = nested["pair"]["sum"] = labels["env"] = 0
    part.ready.set()
    assert reporter.flush(30)
    record = stub.records[1]
    assert (record["step"], record["slice"]) == (3, {"env": "a"})
    pair = {"count": 2, "sum": 6}
    assert record["stats"] == {"x": 1, "y": pair, "tensor": 1, "array": 2, "pair": pair}


def test_a_logged_tensor_keeps_no_graph_and_is_read_on_another_thread(new_reporter, stub):
    readers = []

    class Watched(torch.Tensor):
        def item(self):
            readers.append(threading.current_thread())
            return super().item()

    reporter = new_reporter(stub.url)
    part = hold(reporter)
    saved = torch.ones(4, requires_grad=True) * 2
    alive = weakref.ref(saved)
    reporter.log(1, {"loss": (saved * saved).sum().as_subclass(Watched)})
    del saved
    gc.collect()
    assert alive() is None
    part.ready.set()
    assert reporter.flush(30)
    assert stub.records[1]["stats"] == {"loss": 16}
    assert readers and threading.current_thread() not in readers


def circular():
    value = {}
    value["sum"] = value
    return value


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("bad", "high", "Send a number"),
        ("bad", None, "leave it out"),
        ("bad", [1, 2], "it is a list"),
        ("bad", torch.ones(3), "rlvitals.measure"),
        ("bad", np.ones((2, 2)), "rlvitals.measure"),
        ("bad", torch.ones((), device="meta"), "meta"),
        ("bad", 10**400, "too large"),
        ("bad", {"mean": 1}, "`count`"),
        ("bad", {"sum": 1, "count": 2.5}, "count"),
        ("bad", {"sum": 1, "count": 1, "min": 2, "max": 1}, "Swap them"),
        ("bad", circular(), "nested too deeply"),
        ("bad", rv.Summary(-1, 1.0), "count"),
        ("", 1, "1 to 256 characters"),
        ("x" * 257, 1, "1 to 256 characters"),
        ("a\0", 1, "Remove the NUL"),
        (3, 1, "Give a string"),
        ("\ud800", 1, "valid Unicode"),
    ],
    ids=lambda _: "",
)
def test_a_bad_value_warns_once_and_costs_only_itself(
    new_reporter, stub, warned, name, value, cure
):
    reporter = new_reporter(stub.url)
    for step in range(3):
        reporter.log(step, {name: value, "good": step})
    assert not reporter.flush(30)
    assert [record["stats"] for record in stub.records] == [{"good": step} for step in range(3)]
    [warning] = warned()
    assert cure in warning


@pytest.mark.parametrize("labels", [{"rank": 1}, {"k": [1]}, {"k": "x" * 257}, {1: "a"}])
def test_a_bad_slice_label_costs_only_itself(new_reporter, stub, warned, labels):
    reporter = new_reporter(stub.url)
    reporter.log(0, {"a": 1}, {**labels, "env": "math"})
    assert not reporter.flush(30)
    assert [(r["slice"], r["stats"]) for r in stub.records] == [({"env": "math"}, {"a": 1})]
    assert len(warned()) == 1


def test_a_bad_call_costs_only_itself(new_reporter, stub, warned):
    reporter = new_reporter(stub.url)
    for step in (-1, 1.5, "3", None, float("nan"), True, 2**60, torch.ones(2)):
        reporter.log(step, {"a": 1})
        reporter.end_step(step)
    reporter.log(0, [1, 2])
    reporter.log(2, {"a": 2})
    assert not reporter.flush(30)
    assert reporter.flush(30)
    assert [record["step"] for record in stub.records] == [2]
    [warning] = warned()
    assert "the step is -1" in warning


def test_a_flood_of_bad_names_does_not_flood_the_log(new_reporter, stub, warned):
    reporter = new_reporter(stub.url)
    reporter.log(0, {f"text{index}": "words" for index in range(500)})
    assert not reporter.flush(30)
    assert len(warned()) == 20


def test_pushes_stay_far_under_the_limits(new_reporter, stub):
    reporter = new_reporter(stub.url)
    part = hold(reporter)
    reporter.log(1, {f"{index:0250d}": 1 for index in range(20_000)})
    log_steps(reporter, range(1, 3000))
    part.ready.set()
    assert reporter.flush(60)
    assert max(len(request.body) for request in stub.requests) < wire.MAX_BODY_BYTES / 8
    assert max(len(push["records"]) for push in stub.accepted) <= wire.MAX_RECORDS / 10
    assert sum(len(record.get("stats", {})) for record in stub.records) == 1 + 20_000 + 2999
    assert [record["seq"] for record in stub.records] == list(range(len(stub.records)))


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


def test_an_unreadable_micro_batch_costs_no_other(new_reporter, stub, warned):
    reporter = new_reporter(stub.url)
    part = hold(reporter)
    for value in range(10):
        task = Unprintable() if value in (3, 4) else "math"
        stats = rv.measure({"a": [value]}) + rv.measure({"b": [value]}).label({"task": [task]})
        reporter.log(1, stats)
    reporter.log(1, rv.measure({"c": [1]}).label({"task": [Unprintable()]}), {"env": "code"})
    reporter.end_step(1)
    part.ready.set()
    assert not reporter.flush(30)
    _, record = stub.records
    for name in "ab":
        stat = record["stats"][name]
        assert (stat["count"], stat["sum"], stat["batches"]) == (8, 45 - 3 - 4, 8)
    assert record["last"]
    assert len(warned()) == 1


def test_the_queue_is_bounded_and_steps_still_end(new_reporter, stub, warned, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_QUEUE_BYTES", 10_000)
    reporter = new_reporter(stub.url)
    part = hold(reporter)
    for _ in range(100):
        reporter.log(1, rv.Stats(part))
    reporter.end_step(1)
    part.ready.set()
    assert not reporter.flush(30)
    assert 0 < stub.records[1]["stats"]["held"]["count"] <= 10
    assert stub.records[-1]["last"]
    reporter.log(2, {"a": 2})
    assert reporter.flush(30)
    assert stub.records[-1]["stats"] == {"a": 2}
    assert len(warned()) == 1


def test_threads_may_share_a_reporter(new_reporter, sidecar, run):
    reporter = new_reporter(sidecar.url)
    parts = [range(start, 400, 4) for start in range(4)]
    threads = [threading.Thread(target=log_steps, args=(reporter, steps)) for steps in parts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert reporter.flush(60)
    assert means(sidecar, run) == each_once(range(400))


def test_a_warning_gets_through_a_trainer_s_logging_config(new_reporter, stub, warned, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlvitals"), "disabled", True)
    reporter = new_reporter(stub.url)
    reporter.log(0, {"a": "words"})
    reporter.flush(30)
    assert len(warned()) == 1


def test_slices_whose_values_cancel_are_accepted(new_reporter, sidecar, run, warned):
    reporter, rng = new_reporter(sidecar.url), np.random.default_rng(0)
    for step in range(20):
        values = rng.normal(size=(2, 4)) * 10.0 ** (step - 10)
        centred = (values - values.mean(1, keepdims=True)).T.reshape(8, 1)
        reporter.log(step, rv.measure({"a": centred}, np.ones((8, 1))).label({"g": [0, 1] * 4}))
        reporter.end_step(step)
    assert reporter.flush(PATIENCE)
    assert not warned()
    assert [point["count"] for point in sidecar.points(run, "a")] == [8] * 20


def test_too_many_slices_cost_only_the_slices(new_reporter, sidecar, run, warned):
    reporter, n = new_reporter(sidecar.url), limits.MAX_SLICES + 1
    stats = rv.measure({"a": torch.full((n, 1), 2.0)}, torch.ones(n, 1))
    reporter.log(0, stats.label({"prompt": range(n)}))
    reporter.end_step(0)
    assert reporter.flush(PATIENCE)
    assert [(p["mean"], p["count"], p["state"]) for p in sidecar.points(run, "a")] == [
        (2, n, "complete")
    ]
    (warning,) = warned()
    assert "slices" in warning


def test_a_trainer_that_holds_a_reporter_can_be_copied(new_reporter, sidecar, run, warned):
    trainer = {"reporter": new_reporter(sidecar.url)}
    log_steps(copy.deepcopy(trainer)["reporter"], [0])
    with pickle.loads(pickle.dumps(trainer))["reporter"] as elsewhere:
        log_steps(elsewhere, [1])
    log_steps(trainer["reporter"], [2])
    assert trainer["reporter"].flush(PATIENCE)
    assert means(sidecar, run) == each_once([0, 2])
    (warning,) = warned()
    assert "after pickling" in warning

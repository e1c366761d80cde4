"""A limit drops only the excess."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.intake import limits
from rlvitals_service.intake.parse import parse_push
from rlvitals_service.store.writer import Writer
from tests.support.store import Store


def names(count, prefix="m"):
    return {f"{prefix}{n}": 1 for n in range(count)}


def split(label, values):
    """A statistic with one observation of 2 for each value."""
    parts = {str(value): {"sum": 2, "count": 1} for value in values}
    return {"sum": 2 * len(parts), "count": len(parts), "by": {label: parts}}


def counts(store, metric, label, **window):
    """The observations of each slice, with the unlabelled ones under None."""
    return {
        each["labels"].get(label): sum(point["count"] for point in each["points"])
        for each in store.series(metric, by=label, **window)
    }


def test_too_many_names_cost_only_the_new_names(store):
    assert not store.step(0, names(limits.MAX_METRICS)).warnings
    replies = [
        store.step(step, {f"loss_at_{step}": 1, "m0": step, "k3": 0.5, "rejection_fraction/x": 1})
        for step in (1, 2)
    ]
    (warning,) = replies[0].warnings
    assert "5,000 metric names" in warning and replies[1].warnings == [warning]
    assert store.column("mean", "m0") == {0: 1, 1: 1, 2: 2}
    assert store.column("state", "k3") == {1: "complete", 2: "complete"}
    assert not store.points("loss_at_1") and not store.points("rejection_fraction/x")


def test_a_flooding_label_costs_no_total_and_no_other_label(store):
    flood = limits.MAX_SLICES + 500
    for step, env in enumerate(["math", "code"]):
        stats = {"k3": split("sample", range(step * flood, (step + 1) * flood))}
        reply = store.push({"step": step, "last": True, "slice": {"pool": env}, "stats": stats})
        (warning,) = reply.warnings
        assert "'sample'" in warning and "10,000 slices" in warning
    assert store.column("sum", "k3") == {0: 2 * flood, 1: 2 * flood}
    assert set(store.column("state", "k3").values()) == {"complete"}
    assert counts(store, "k3", "pool") == {"math": flood, "code": flood}
    by_sample = counts(store, "k3", "sample")
    assert (len(by_sample) - 1, sum(by_sample.values())) == (limits.MAX_SLICES - 1, 2 * flood)


def test_a_growing_label_is_charged_only_for_its_own_metrics(store):
    store.push({"step": 0, "last": True, "slice": {"env": "math"}, "stats": names(4000)})
    records = [
        {"step": step, "last": True, "slice": {"version": step}, "stats": {"m0": 1}}
        for step in range(1, 1200)
    ]
    assert not store.push(*records).warnings
    assert len(counts(store, "m0", "version", first=1)) == 1199


def test_slices_times_metrics_is_limited_apart_from_the_main_metrics(store):
    store.push({"step": 1, "slice": {"a": 0}, "stats": names(2500)})
    records = [{"step": 1, "slice": {"a": n}, "stats": {"m0": 1, "k3": 1}} for n in range(1, 102)]
    (warning,) = store.push(*records).warnings
    assert "250,000 slices times metrics" in warning
    assert counts(store, "m0", "a") == {str(n): 1 for n in range(100)} | {None: 2}
    assert counts(store, "k3", "a") == {str(n): 1 for n in range(1, 102)}


def test_too_many_labels_cost_only_the_new_labels(store):
    store.push({"step": 0, "last": True, "slice": names(limits.MAX_LABELS), "stats": {"a": 1}})
    labels = {"m0": "x", "late": "x", "env": "x"}
    (warning,) = store.push({"step": 1, "last": True, "slice": labels, "stats": {"a": 1}}).warnings
    assert "32 slice labels" in warning
    assert [counts(store, "a", label, first=1) for label in labels] == [
        {"x": 1},
        {None: 1},
        {"x": 1},
    ]


def test_the_limit_holds_when_steps_alternate_between_windows(store):
    steps = (999, 1000, 2000)
    for turn in range(3):
        for step in steps:
            store.step(step, {"a": split("id", range(turn * 4000, (turn + 1) * 4000))})
        store.reopen()
    for step in steps:
        by_id = counts(store, "a", "id", first=step, last=step)
        assert (by_id.pop(None), len(by_id)) == (2000, limits.MAX_SLICES)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_kept_is_whole_and_does_not_depend_on_batching(tmp_path, monkeypatch, seed):
    small = {"MAX_METRICS": 4, "MAX_LABELS": 2, "MAX_SLICES": 6, "MAX_SLICED_VALUES": 12}
    small |= {"RESERVED_SLICES": 2, "RESERVED_SLICED_VALUES": 4, "SLICE_WINDOW": 2}
    for name, value in small.items():
        monkeypatch.setattr(limits, name, value)
    rng, metrics, labels = random.Random(seed), ["k3", "reward", *"abcde"], ["env", *"xyz"]
    records = [
        {
            "step": rng.randrange(5),
            "slice": {label: str(rng.randrange(6)) for label in rng.sample(labels, 2)},
            "stats": dict.fromkeys(rng.sample(metrics, 3), 1),
        }
        for _ in range(60)
    ]

    def kept(batch):
        store = Store(tmp_path / str(batch))
        for first in range(0, len(records), batch):
            store.push(*records[first : first + batch])
        found = {
            (metric, label, each["labels"].get(label), point["step"]): point["count"]
            for metric in metrics
            for label in [None, *labels]
            for each in store.series(metric, by=label)
            for point in each["points"]
            if each["labels"] or label is None
        }
        store.database.close()
        return found

    sent = {}
    for record in records:
        for metric in record["stats"]:
            for label, value in [(None, None), *record["slice"].items()]:
                key = (metric, label, value, record["step"])
                sent[key] = sent.get(key, 0) + 1
    at_once = kept(60)
    assert at_once == kept(1) == kept(7)
    assert at_once.items() < sent.items()
    assert {key for key in sent if key[0] == "k3" and key[1] is None} <= at_once.keys()


def test_the_metric_of_a_configured_rule_is_never_dropped(tmp_path):
    store = Store(tmp_path)
    store.step(0, names(limits.MAX_METRICS))
    config = AlertConfig.model_validate({"rules": {"mine": {"metric": "grad_norm", "above": 9}}})
    push = {"run": "r", "records": [{"step": 1, "last": True, "stats": {"grad_norm": 10, "b": 1}}]}
    storing = Writer(store.database, config.watched_metrics()).store(
        parse_push(json.dumps(push).encode())
    )
    with ThreadPoolExecutor(1) as thread:  # Playwright may be running a loop on this one.
        _, reply = thread.submit(asyncio.run, storing).result()
    assert reply.warnings
    assert (store.column("mean", "grad_norm"), store.points("b")) == ({1: 10}, [])
    store.database.close()

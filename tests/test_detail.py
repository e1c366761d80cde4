"""Slices, lengths, histograms and worst sequences, from tensors to the HTTP API."""

import math
import pickle

import numpy as np
import pytest
import torch

import rlvitals as rv
from rlvitals import histogram as detail
from rlvitals.tensors.engine.breakdown import bin_of

LIMIT = 0.02


@pytest.fixture
def sequences(sidecar, run):
    """Forty sequences that two ranks reported in uneven micro-batches, as plain dicts."""
    rng = np.random.default_rng(0)
    made = []
    for index in range(40):
        x = rng.normal(0, rng.choice([0.05, 0.3]), rng.integers(1, 70))
        task = [None, "math", "code"][index % 3]
        made.append({"id": f"s{index}", "x": x, "k3": np.mean(np.expm1(x) - x), "task": task})
    rule = rv.Correction(reject=[rv.Reject("seq_mean_k3", LIMIT)])
    for rank, batches in enumerate([(made[:3], made[3:25]), (made[25:],)]):
        with rv.Reporter(run, sidecar.url, rank=rank, world_size=2) as reporter:
            for batch in batches:
                x = [torch.tensor(each["x"]) for each in batch]
                zeros, mask = [each * 0 for each in x], [torch.ones_like(each) for each in x]
                slices = {"task": [each["task"] for each in batch], "version": 7}
                stats = rv.correct(x, zeros, mask, rule).stats
                reporter.log(1, stats.label(slices, ids=[each["id"] for each in batch]))
            reporter.end_step(1)
            assert reporter.flush(30)
    return made


def _rates(sidecar, run, by):
    found = sidecar.get("/v1/series", run=run, metric="rejection_fraction", by=by)["series"]
    return {s["labels"].get(by): (s["points"][0]["sum"], s["points"][0]["count"]) for s in found}


def _rate(chosen):
    return sum(len(s["x"]) for s in chosen if s["k3"] > LIMIT), sum(len(s["x"]) for s in chosen)


def test_labels_split_a_micro_batch_by_sequence(sidecar, run, sequences):
    tasks = {t: _rate([s for s in sequences if s["task"] == t]) for t in (None, "math", "code")}
    assert _rates(sidecar, run, "task") == tasks
    assert _rates(sidecar, run, "version") == {"7": _rate(sequences)}
    [point] = sidecar.points(run, "rejection_fraction")
    batches = [_rate(sequences[a:b]) for a, b in [(0, 3), (3, 25), (25, 40)]]
    assert point["mean_of_means"] == pytest.approx(np.mean([a / b for a, b in batches]))


def test_rates_by_length(sidecar, run, sequences):
    found = _rates(sidecar, run, "response_length")
    bounds = [[int(end) for end in bucket.split("-")] for bucket in found]
    assert bounds == sorted(bounds)
    assert sum(count for _, count in found.values()) == _rate(sequences)[1]
    for ends, rate in zip(bounds, found.values(), strict=True):
        assert rate == _rate([s for s in sequences if ends[0] <= len(s["x"]) <= ends[-1]])


def test_histograms_and_worst_sequences_pool_over_ranks(sidecar, run, sequences):
    found = sidecar.get("/v1/detail", run=run)
    [histogram] = found["histograms"]
    assert (histogram["criterion"], histogram["upper"]) == ("seq_mean_k3", LIMIT)
    assert sum(each["sequences"] for each in histogram["bins"]) == 40
    for each in histogram["bins"]:
        inside = [len(s["x"]) for s in sequences if each["start"] <= s["k3"] < each["end"]]
        assert (each["tokens"], each["sequences"]) == (sum(inside), len(inside))

    worst = sorted(sequences, key=lambda s: -s["k3"])[:5]
    expected = [(s["id"], int(int(s["id"][1:]) >= 25), len(s["x"])) for s in worst]
    [step] = found["worst"]
    assert [(s["id"], s["rank"], s["rejected"]) for s in step["sequences"]] == expected
    assert sidecar.get("/v1/detail", run=run, **{"from": 2}) == {"histograms": [], "worst": []}


def test_every_score_falls_in_its_bin():
    scores = np.array([0, 1e-300, 2**-40, 1e-9, 0.124999, 0.125, 1, 1.124, 1.125, 5e8])
    for score, index in zip(scores, bin_of(scores).astype(int).tolist(), strict=True):
        assert detail.bin_start(index) <= score < detail.bin_start(index + 1)
    assert bin_of(np.array([math.inf, math.nan])).tolist() == [detail.HIGHEST_BIN] * 2


def test_labels_are_copied_and_take_any_container():
    ones, versions, ids = torch.ones(2, 3), torch.tensor([4, 5]), np.array([10, 11])
    stats = rv.mismatch_stats(ones, ones * 0, ones) + rv.measure({"lr": 0.1})
    stats = stats.label(
        {"version": list(versions), "all": torch.tensor(3).bfloat16(), "note": ["a\0", "b" * 999]},
        ids=ids,
    )
    versions += 9
    summaries = pickle.loads(pickle.dumps(stats)).summaries()
    assert list(summaries["k3"].by["version"]) == ["4", "5"]
    assert list(summaries["k3"].by["note"]) == ["a", "b" * 256]
    assert list(summaries["k3"].by["all"]) == ["3"]
    assert list(summaries["lr"].by) == ["all"]


@pytest.mark.parametrize(
    ("slices", "cure"), [({"task": ["a"]}, "one value per sequence"), ({"rank": 1}, "other than")]
)
def test_bad_labels_name_the_cure(slices, cure):
    ones = torch.ones(2, 3)
    with pytest.raises(ValueError, match=cure):
        rv.mismatch_stats(ones, ones, ones).label(slices)

"""Micro-batches that are read as one table pool to what they give one at a time."""

import math
import pickle
import random

import msgspec
import pytest
import torch

import rlvitals as rv
from rlvitals import stats as stats_module
from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.readings import pool
from rlvitals.stats import read
from rlvitals.tensors.engine import breakdown

CORRECTIONS = [
    rv.Correction(
        rv.Weights("token", upper=1.1, normalize=True), [rv.Reject("token_k2", upper=0.01)]
    ),
    rv.Correction(
        rv.Weights("token", upper=1.05, normalize=True), [rv.Reject("token_k2", upper=0.01)]
    ),
    rv.Correction(rv.Weights("sequence", upper=2), [rv.Reject("seq_mean_k3", upper=0.005)]),
    rv.Correction(rv.Weights("sequence", upper=2), [rv.Reject("seq_mean_k3", upper=0.004)]),
]


def micro_batch(choose, *, packed=False, lag=None, dtype=torch.float64):
    sequences, width = choose([0, 1, 5, 9]), choose([1, 40])
    logp = -torch.rand(sequences, width, dtype=dtype)
    other = logp + 0.1 * torch.randn_like(logp)
    mask = torch.rand(sequences, width) < choose([0, 0.5, 1, 1])
    other[:1, :1] = choose([math.nan, -1.0, -1.0])
    lags = lag and torch.randint(-1, 6, logp.shape if lag == "token" else (sequences,)).float()
    layout = {}
    if packed:
        ends = sorted(choose(range(logp.numel() + 1)) for _ in range(sequences - 1))
        layout["cu_seqlens"] = torch.tensor([0, *ends, logp.numel()][: sequences + 1])
        logp, other, mask = logp.flatten(), other.flatten(), mask.flatten()
    stats = rv.correct(logp, other, mask, choose(CORRECTIONS), lag=lags, **layout).stats
    clip = choose([(0.02, 0.02), (0.1, 0.1)])
    advantages, level = torch.randn(sequences), choose(["token", "sequence"])
    stats += rv.policy_stats(
        other, logp, mask, advantages=advantages, clip=clip, level=level, entropy=logp, **layout
    )
    stats += rv.measure(
        {"length": torch.rand(sequences), "lr": 0.5}, choose([mask, None]), **layout
    )
    stats += rv.group_advantages(torch.rand(sequences).round(), torch.arange(sequences) // 2).stats
    tasks = [choose(["a", "b", None, 1, True, 1.0]) for _ in range(sequences)]
    slices = choose([{}, {"task": tasks}, {"task": tasks, "turn": torch.randint(3, (sequences,))}])
    return stats.label(slices, ids=choose([None, torch.randint(12, (sequences,))]))


def leaves(value, path=()):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in leaves(item, (*path, key)).items()}
    return {path: value}


def assert_same(together, apart):
    found, expected = leaves(msgspec.to_builtins(together)), leaves(msgspec.to_builtins(apart))
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        assert found[path] == value or math.isclose(found[path], value, abs_tol=1e-12), path


@pytest.fixture
def tables(monkeypatch):
    """The number of rows in each table that has been pooled."""
    rows, original = [], breakdown.MetricTable

    def counting(metrics, batches):
        rows.append(len(batches))
        return original(metrics, batches)

    monkeypatch.setattr(breakdown, "MetricTable", counting)
    return rows


@pytest.mark.parametrize(
    "options",
    [{}, {"packed": True}, {"lag": "sequence"}, {"lag": "token"}, {"dtype": torch.float32}],
)
def test_together_equals_one_at_a_time(options):
    torch.manual_seed(0)
    choose = random.Random(0).choice
    batches = [micro_batch(choose, **choose([options, options, {}])) for _ in range(60)]
    assert_same(read(sum(batches)), pool([read(each) for each in batches]))


def test_a_slice_counts_the_micro_batches_in_which_it_had_observations():
    stats = (
        rv.measure({"v": [1, 3, 10]}).label({"task": ["a", "a", "b"]})
        + rv.measure({"v": [8, math.nan]}).label({"task": ["a", "b"]})
        + rv.measure({"v": [math.nan]}).label({"task": ["c"]})
    )
    a = rv.Summary(3, 12.0, m2=26.0, min=1.0, max=8.0, batches=2, mean_sum=2.0 + 8.0)
    b = rv.Summary(1, 10.0, m2=0.0, min=10.0, max=10.0, nonfinite=1)
    total = stats.summaries()["v"]
    assert total.by == {"task": {"a": a, "b": b, "c": rv.Summary(nonfinite=1)}}
    assert (total.batches, total.mean_of_means) == (2, pytest.approx((14 / 3 + 8) / 2))


def test_the_worst_sequences_are_distinct_and_ties_go_by_id():
    def gaps(values, ids):
        logp = torch.tensor(values)[:, None]
        return rv.mismatch_stats(logp, torch.zeros_like(logp), torch.ones_like(logp)).label(ids=ids)

    stats = gaps([3.0] * 6, ["same"] * 6) + gaps([1.0] * 6, list("zyxwvu"))
    stats += gaps([0.0, math.nan], ["a", "broken"])
    assert [each.id for each in read(stats).worst] == ["broken", "same", "u", "v", "w"]


def test_micro_batches_share_a_table_also_after_pickling_or_selection(tables):
    ones = torch.ones(4, 3)
    stats = rv.measure({"loss": ones}, ones).label({"task": list("abcd")})
    assert read(*[pickle.loads(pickle.dumps(stats)) for _ in range(10)]).stats["loss"].count == 120
    shards = [MicroBatch(mask=ones, whole_sequences=False, entropy=ones).stats() for _ in range(5)]
    assert read(*shards).stats["entropy"].batches == 5
    assert tables == [40, 20]


def test_a_table_is_bounded(tables, monkeypatch):
    monkeypatch.setattr(stats_module, "_ROWS_PER_TABLE", 8)
    total = sum(rv.measure({"v": [n] * 4}) for n in range(5)).summaries()["v"]
    assert tables == [8, 8, 4]
    assert (total.count, total.sum, total.batches, total.mean_sum) == (20, 40, 5, 10)

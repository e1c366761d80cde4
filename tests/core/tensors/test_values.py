"""Numbers that can be checked by hand, and the limits of precision."""

import math

import numpy as np
import pytest
import torch

import rlvitals as rv
from tests.core.tensors.reference import NAN, assert_summarises


def pair(log_ratios, dtype=torch.float32):
    """Two log-probs with exactly this difference, and a full mask."""
    v = torch.as_tensor(log_ratios, dtype=dtype)
    return v.clamp(max=0), (-v).clamp(max=0), torch.ones_like(v)


def measured(value, *mask):
    return rv.measure({"a": value}, *mask).summaries()["a"]


def test_a_small_batch_counts_only_for_its_tokens():
    parts = [rv.policy_stats(*pair(d), advantages=1) for d in ([0.5], [0] * 7)]
    pooled = sum(parts).summaries()
    assert (pooled["clipfrac"].mean, pooled["clipfrac"].mean_of_means) == (0.125, 0.5)
    assert pooled["approxkl"].mean == 0.015625


def test_without_advantages_there_is_no_clipfrac():
    summaries = rv.policy_stats(*pair([0.5, 0, -0.5, 0])).summaries()
    assert "clipfrac" not in summaries
    assert summaries["ratio_outside_fraction"].mean == 0.5


@pytest.mark.parametrize(("clip", "outside"), [(0, 2), ((1, 0.2), 1), ([5, math.inf], 0)])
def test_a_band_may_be_closed_or_open(clip, outside):
    summaries = rv.policy_stats(*pair([30, 0, -30]), clip=clip).summaries()
    assert summaries["ratio_outside_fraction"].sum == outside


def test_a_fully_masked_batch_has_no_mean_and_leaves_others_alone():
    logp, rollout_logp, mask = pair([1.0])
    empty = rv.mismatch_stats(logp, rollout_logp, 0 * mask)
    assert empty.summaries()["k3"] == rv.Summary()
    k3 = (empty + rv.mismatch_stats(logp, rollout_logp, mask)).summaries()["k3"]
    assert (k3.mean, k3.mean_of_means) == pytest.approx((math.e - 2, math.e - 2))


@pytest.mark.parametrize(
    ("empty", "packing"),
    [(torch.zeros(shape), {}) for shape in [(0,), (0, 4), (3, 0), (0, 0)]]
    + [([], {}), (torch.zeros(0), {"cu_seqlens": [0]}), (torch.zeros(0), {"cu_seqlens": [0, 0]})],
)
def test_an_empty_batch_is_normal(empty, packing):
    stats = (
        rv.policy_stats(empty, empty, empty, advantages=empty, entropy=empty, **packing)
        + rv.policy_stats(empty, empty, empty, advantages=1.0, ref_logp=empty, **packing)
        + rv.mismatch_stats(empty, empty, empty, **packing)
        + rv.rejection_stats(empty, empty, **packing)
        + rv.measure({"a": empty}, empty, **packing)
        + rv.measure({"a": empty})
    )
    assert set(stats.summaries().values()) == {rv.Summary()}


@pytest.mark.parametrize("empty", [torch.zeros(0, 4), []])
def test_an_empty_list_is_a_value_for_each_of_no_sequences(empty):
    scored = rv.group_advantages([], [], valid=[])
    stats = (
        scored.stats
        + rv.policy_stats(empty, empty, empty, advantages=[])
        + rv.rejection_stats(empty, [])
        + rv.measure({"a": []}, empty)
    )
    assert set(stats.summaries().values()) == {rv.Summary()}
    assert scored.advantages.shape == (0,)
    assert rv.aggregate_loss(empty, empty, kept=[]).mean == 0


def test_values_that_are_all_capped_have_one_extreme():
    rule = rv.Correction(rv.Weights("token", upper=1.3))
    logp = torch.tensor([1.0, 2.0, 3.0])
    weight = rv.correct(logp, 0 * logp, logp, rule).stats.summaries()["is_weight"]
    assert (weight.min, weight.max, weight.variance) == (weight.max, pytest.approx(1.3), 0)


def test_a_sum_that_overflows_has_no_variance():
    zeros, huge = torch.zeros(3), torch.tensor([3e38, 3e38, 1.0])
    entropy = rv.policy_stats(zeros, zeros, huge, entropy=huge).summaries()["entropy"]
    assert (entropy.mean, entropy.variance) == (None, None)


def test_a_nan_is_counted_apart():
    logp, rollout_logp = torch.tensor([-1.0, -1, -1]), torch.tensor([-1, NAN, -1.5])
    k3 = rv.mismatch_stats(logp, rollout_logp, [1, 1, 1]).summaries()["k3"]
    assert (k3.mean, k3.count, k3.nonfinite) == pytest.approx((0.0743606, 2, 1))


def test_huge_log_ratios_are_clamped_and_reported():
    summaries = rv.mismatch_stats(*pair([100, -100])).summaries()
    assert summaries["k3"].mean == pytest.approx(2.42583e8, rel=1e-5)
    assert summaries["saturated_fraction"].mean == 1


def test_k3_of_a_tiny_gap():
    k3 = rv.mismatch_stats(*pair([5e-5])).summaries()["k3"]
    assert k3.mean == pytest.approx(1.25e-9, rel=1e-4, abs=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_k3_is_accurate_for_every_log_ratio(device, sign):
    sizes = torch.cat(
        [torch.logspace(-6, math.log10(19.99), 50_000), torch.linspace(0.2, 0.5, 10**5)]
    )
    (measured,) = rv.mismatch_stats(*pair(sign * sizes[:, None].to(device)))._measurements
    x = sign * sizes.double().numpy()
    table = measured.table([measured])
    np.testing.assert_allclose(table.values["k3"].total, np.expm1(x) - x, rtol=1e-5)


def test_k3_is_not_negative_where_it_underflows():
    x = torch.logspace(-44, -6, 500)
    assert rv.mismatch_stats(*pair(torch.cat([x, -x]))).summaries()["k3"].min == 0


def test_the_variance_of_a_steady_gap_survives_float32():
    x = 3 + torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)) * 1e-3
    logp, rollout_logp, _ = pair(x)
    mask = torch.arange(3000).expand(4, -1) % 3 > 0
    summary = rv.mismatch_stats(logp, rollout_logp, mask).summaries()["abs_log_ratio"]
    assert summary.variance == pytest.approx(x[mask].double().var(correction=0).item(), rel=1e-4)


@pytest.mark.parametrize("mask", [None, [1, 1]])
def test_the_variance_of_large_values_pools_exactly(mask):
    parts = [rv.measure({"a": 1e6 + torch.tensor(v)}, mask) for v in ([0.0, 1], [4.0, 5])]
    assert sum(parts).summaries()["a"].variance == 4.25


def test_bfloat16_does_not_saturate():
    ones = torch.ones(1001, dtype=torch.bfloat16)
    singly = sum(rv.measure({"a": one}) for one in ones).summaries()["a"]
    for summary in (measured(ones), measured(ones, ones), singly):
        assert (summary.sum, summary.mean) == (1001, 1)


def test_counts_stay_exact_past_float32():
    ones = torch.ones(2**24 + 1, dtype=torch.bool)
    for summary in (measured(ones), rv.rejection_stats(ones, 0).summaries()["rejection_fraction"]):
        assert (summary.count, summary.sum) == (16777217, 16777217)


@pytest.mark.parametrize(
    ("value", "observations"),
    [
        (0.1, [0.1]),
        (True, [1]),
        (NAN, [NAN]),
        (torch.tensor(2**40 + 1), [2**40 + 1]),
        ([1, None, 2.5], [1, NAN, 2.5]),
        ([[1, 2], [], [3]], [1, 2, 3]),
        ([torch.tensor(1.0), 2], [1, 2]),
        (np.arange(4)[::-1], range(4)),
        (torch.arange(3000).view(10, 10, 30).transpose(0, 2), range(3000)),
    ],
)
def test_measure_takes_anything_numeric(value, observations):
    assert_summarises(measured(value), observations, 1e-12)


def test_measure_tells_tokens_from_sequences_and_single_numbers():
    mask = torch.tensor([[1, 1], [0, 0], [1, 0]])
    values = {"loss": torch.tensor([[1, 2], [9, 9], [3, 9]]), "length": [2, 9, 1], "lr": 0.5}
    summaries = rv.measure(values, mask).summaries()
    assert [(each.count, each.sum) for each in summaries.values()] == [(3, 6), (2, 3), (1, 0.5)]


def test_whole_sequences_can_be_rejected():
    stats = rv.rejection_stats(torch.tensor([1, 1, 1, 0, 1]), [0, 0, 1], cu_seqlens=[0, 3, 4, 5])
    assert [each.mean for each in stats.summaries().values()] == [3 / 4, 1 / 2]


def test_views_of_a_padded_tensor_are_read_without_their_gaps():
    padded = torch.tensor([[9.0, 1, 2], [3, 9, 9]])
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    jagged = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert_summarises(measured(jagged, [[1, 1], [1]]), [1, 2, 3], 1e-12)


def test_a_packed_batch_may_keep_a_leading_one():
    stats = rv.rejection_stats(torch.ones(1, 3), torch.tensor([[1, 0, 1]]), cu_seqlens=[0, 2, 3])
    assert stats.summaries()["seq_rejection_fraction"].mean == 0.5

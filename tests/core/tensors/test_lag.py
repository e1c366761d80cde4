"""`staleness`, and the slice `lag`."""

import math
import random
from collections import defaultdict

import pytest
import torch

import rlvitals as rv
from tests.core.tensors import reference
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, assert_summarises, options
from tests.core.tensors.test_correction_reference import rows_of

BUCKETS = {0: "0", 0.5: "1", 1: "1", 2: "2-3", 3: "2-3", 4: "4+", 70: "4+", -1: "", NAN: ""}
RULES = [
    None,
    rv.Correction(rv.Weights("token", 1.2, normalize=True), [rv.Reject("token_ratio", 1.5)]),
    rv.Correction(rv.Weights("geometric", 1.02), [rv.Reject("seq_mean_k3", 0.045)]),
]


@pytest.mark.parametrize("given_as", [torch.tensor, list])
def test_a_partial_rollout_is_stale_only_in_its_old_tokens(given_as):
    lag = given_as([[4, 4, 0, 0], [0, 0, 0, 0]])
    x, mask = torch.tensor([[0.5, 0.5, 0, 0], [0, 0, 0, 0]]), torch.ones(2, 4)
    found = rv.correct(x, 0 * x, mask, rv.Correction(), lag=lag).stats.summaries()
    k3 = {bucket: part.mean for bucket, part in found["k3"].by["lag"].items()}
    assert k3 == pytest.approx({"0": 0, "4+": math.exp(0.5) - 1.5}, 1e-5)
    assert (found["staleness"].mean, found["seq_rejection_fraction"].count) == (1, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_each_slice_holds_the_tokens_of_its_lags(device, layout, per_token, rule):
    rng, lengths = random.Random(0), [9, 0, 40, 3, 1, 17, 5, 8, 30]
    x = [[rng.choice([NAN, *[rng.gauss(0, 0.3)] * 9]) for _ in range(n)] for n in lengths]
    mask = [[rng.random() < 0.9 for _ in row] for row in x]
    lags = [[each] * n for each, n in zip(BUCKETS, lengths, strict=True)]
    lag = list(BUCKETS)
    if per_token:
        lags = [rng.choices(lag, k=n) for n in lengths]
        lag = arrange(layout, lags, device=device)
    tensors = [
        arrange(layout, rows, torch.float64, device, padding=0)
        for rows in (x, [[0] * n for n in lengths], mask)
    ]
    if rule is None:
        stats = rv.mismatch_stats(*tensors, lag=lag, **options(layout, x, device))
    else:
        fixed = rv.correct(*tensors, rule, lag=lag, **options(layout, x, device))
        stats = fixed.stats
        weights, kept = (rows_of(each, layout, lengths) for each in (fixed.weights, fixed.mask))

    expected, known = defaultdict(lambda: defaultdict(list)), []
    for s, t in [(s, t) for s, n in enumerate(lengths) for t in range(n) if mask[s][t]]:
        token = reference.mismatch(x[s][t], 0)
        if rule:
            token |= {
                "is_weight": float(weights[s][t]),
                "rejection_fraction": 1 - float(kept[s][t]),
            }
        for name, value in token.items():
            expected[name][BUCKETS[lags[s][t]]].append(value)
        known += [lags[s][t]] if math.isfinite(lags[s][t]) else []
    found = stats.label({"task": "math"}).summaries()
    assert_summarises(found["staleness"], known, 1e-6)
    for name, buckets in expected.items():
        assert found[name].by["lag"].keys() == buckets.keys()
        assert found[name].by["task"]["math"].count == found[name].count
        for bucket, values in buckets.items():
            assert_summarises(found[name].by["lag"][bucket], values, 1e-9, name)


def test_one_lag_serves_for_all_and_a_wrong_shape_is_refused():
    ones = torch.ones(2, 3)
    assert rv.mismatch_stats(ones, ones, ones, lag=2).summaries()["k3"].by["lag"].keys() == {"2-3"}
    with pytest.raises(ValueError, match=r"lag has shape \(3,\).*each of 2 sequences"):
        rv.mismatch_stats(ones, ones, ones, lag=[0, 1, 2])
    with pytest.raises(ValueError, match="lag has 6 tokens in 2 ragged sequences"):
        rv.mismatch_stats(ones, ones, ones, lag=[[0, 1], [0, 1, 2, 3]])


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_a_batch_without_tokens_has_no_staleness(shape):
    empty = torch.ones(shape)
    assert rv.mismatch_stats(empty, empty, empty, lag=empty).summaries()["staleness"].mean is None

"""`correct` on figures that can be checked by hand."""

import math

import pytest
import torch

import rlvitals as rv
from rlvitals.histogram import HIGHEST_BIN, LOWEST_BIN
from rlvitals.stats import read
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, options

INF = math.inf
CAPPED = rv.Weights("token", upper=2)


def run(x, *reject, weights=None, **extras):
    x = torch.tensor(x)
    rule = rv.Correction(weights=weights, reject=reject)
    return rv.correct(x.clamp(max=0), (-x).clamp(max=0), torch.ones_like(x), rule, **extras)


def means(result):
    return {name: summary.mean for name, summary in result.stats.summaries().items()}


def test_a_nan_is_rejected_and_counted():
    logp, rollout = torch.tensor([-1.0, -1, -1]), torch.tensor([-1, NAN, -1.5])
    fixed = rv.correct(logp, rollout, torch.ones(3), rv.Correction(weights=CAPPED))
    assert fixed.weights.tolist() == pytest.approx([1, 0, 1.648721])
    assert fixed.mask.tolist() == [1, 0, 1]
    k3 = fixed.stats.summaries()["k3"]
    assert (k3.mean, k3.count, k3.nonfinite) == (pytest.approx(0.0743606, 1e-5), 2, 1)
    assert means(fixed)["rejection_fraction"] == 1 / 3


def test_huge_log_ratios_are_clamped():
    fixed = run([100.0, -100], rv.Reject("geo_ratio", upper=2), weights=CAPPED)
    assert fixed.mask.tolist() == [1, 1]
    assert fixed.weights.tolist() == pytest.approx([2, 2.06115e-9], 1e-5, 0)
    assert means(fixed)["k3"] == pytest.approx(2.42583e8, 1e-5)
    assert means(fixed)["saturated_fraction"] == 1


def test_rejection_changes_neither_the_weights_nor_the_mismatch():
    fixed = run([0.0, 0, 0, 2], rv.Reject("token_ratio", upper=2))
    assert (fixed.mask.tolist(), fixed.weights.tolist()) == ([1, 1, 1, 0], [1, 1, 1, 1])
    found = means(fixed)
    assert found["k3"] == pytest.approx(1.097264)
    assert (found["rejection_fraction"], found["is_weight"]) == (0.25, 1)
    assert fixed.stats.summaries()["k3"].count == 4


@pytest.mark.parametrize(
    ("ratio", "k3"), [(0.5, 0.193), (2, 0.307), (10, 6.70), (100, 94.4), (0.01, 3.615)]
)
def test_k3_is_lopsided(ratio, k3):
    assert means(run([math.log(ratio)]))["k3"] == pytest.approx(k3, 1e-3)


def test_veto_treats_a_ratio_and_its_inverse_alike():
    x = [[math.log(100)], [math.log(0.01)]]
    assert run(x, rv.Reject("seq_max_k3", upper=10)).mask.tolist() == [[0], [1]]
    assert run(x, rv.Reject("veto", upper=4.6)).mask.tolist() == [[0], [0]]
    assert run(x, rv.Reject("veto", upper=4.61)).mask.tolist() == [[1], [1]]


def test_vetoes_see_past_the_clamp():
    x = [[0, 30], [0, -30], [0, INF], [0, -INF], [0, NAN], [0, 24]]
    assert run(x, rv.Reject("veto", upper=25)).mask[:, 0].tolist() == [0, 0, 0, 0, 1, 1]
    assert run(x, rv.Reject("veto_low", lower=1e-11)).mask[:, 0].tolist() == [1, 0, 1, 0, 1, 1]


def test_a_band_masks_tokens_and_leaves_their_weights():
    x = [0.1, -1.5, 0.8, -10, 0.3]
    fixed = run(x, rv.Reject("token_ratio", upper=2, lower=0.5), weights=CAPPED)
    assert fixed.mask.tolist() == [1, 0, 0, 0, 1]
    assert fixed.weights.tolist() == pytest.approx([min(math.exp(v), 2) for v in x], 1e-5, 0)


def test_bounds_are_inclusive():
    edges = [math.log(2), -math.log(2)]
    assert run(edges, rv.Reject("token_ratio", upper=2)).mask.all()
    assert run(edges, weights=rv.Weights("token", upper=2, lower=0.5, mode="zero")).weights.all()
    assert run([0.5, -0.5], rv.Reject("seq_mean_k2", upper=0.125)).mask.all()


def test_weights_that_are_all_zero_stay_so_when_normalised():
    weights = rv.Weights("token", upper=2, lower=0.5, mode="zero", normalize=True)
    fixed = run([3.0, -3], weights=weights)
    assert (fixed.weights.tolist(), fixed.mask.tolist()) == ([0, 0], [1, 1])
    assert means(fixed)["zero_weight_fraction"] == 1


def test_a_histogram_counts_tokens_and_sequences():
    fixed = run([[0, 1, -1.5], [2, 2, NAN]], rv.Reject("token_ratio", upper=4))
    found = read(fixed.stats).histograms["token_ratio"]
    assert found.bins == [LOWEST_BIN, 0, 4, 8, HIGHEST_BIN]
    assert (found.tokens, found.sequences) == ([1, 1, 1, 2, 1], [0, 0, 1, 0, 1])
    assert (found.lower, found.upper) == (0.25, 4)


def test_labels_reach_rates_and_the_worst_sequences():
    fixed = run([[0.0, 0], [1, 1]], rv.Reject("seq_mean_k3", upper=0.1))
    found = read(fixed.stats.label({"task": ["math", "code"]}, ids=["a", "b"]))
    by_task = found.stats["rejection_fraction/seq_mean_k3"].by["task"]
    assert (by_task["math"].mean, by_task["code"].mean) == (0, 1)
    assert found.stats["rejection_fraction"].by["response_length"]["2-3"].mean == 0.5
    assert [(each.id, each.rejected) for each in found.worst] == [("b", 2), ("a", 0)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_join_the_callers_graph(layout):
    rows = [[0.0, 1], [0.5]]
    logp, rollout = arrange(layout, rows, padding=0), arrange(layout, [[0, 0], [0]], padding=0)
    rule = rv.Correction(weights=CAPPED, reject=[rv.Reject("seq_max_k2", upper=0.2)])
    mask = arrange(layout, [[1, 1], [1]], torch.bool, padding=0)
    fixed = rv.correct(logp, rollout, mask, rule, **options(layout, rows))
    scale = torch.ones((), requires_grad=True)
    if layout == "list":
        loss = sum(
            (scale * p * w * m).sum()
            for p, w, m in zip(logp, fixed.weights, fixed.mask, strict=True)
        )
    else:
        loss = (scale * logp * fixed.weights * fixed.mask).sum()
    loss.backward()
    assert scale.grad.item() == pytest.approx(0.5 * math.exp(0.5))


def test_a_narrowed_jagged_tensor_gets_its_gaps_back():
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    padded = torch.tensor([[9, 0.0, 0.5], [1, 9, 9]])
    logp = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    fixed = rv.correct(logp, logp * 0, logp * 0 + 1, rv.Correction(weights=CAPPED))
    products = torch.cat((fixed.weights * logp).unbind())
    assert products.tolist() == pytest.approx([0, 0.5 * math.exp(0.5), 2])


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0,)])
def test_an_empty_batch_is_normal(shape):
    empty = torch.zeros(shape)
    reject = [rv.Reject("token_k3", upper=1), rv.Reject("veto", upper=1)]
    rule = rv.Correction(weights=rv.Weights("sequence", normalize=True), reject=reject)
    fixed = rv.correct(empty, empty, empty, rule)
    assert fixed.weights.shape == fixed.mask.shape == shape
    assert set(means(fixed).values()) == {None}


def test_what_is_missing_is_named():
    with pytest.raises(ValueError, match="Pass groups="):
        run([0.0], rv.Reject("group_mean_k3", upper=1))
    with pytest.raises(ValueError, match="Pass token_kl="):
        run([0.0], rv.Reject("seq_max_kl", upper=1))
    with pytest.raises(ValueError, match="token_kl has shape"):
        run([0.0], rv.Reject("seq_max_kl", upper=1), token_kl=torch.zeros(2))
    with pytest.raises(TypeError, match=r"Correction\.preset"):
        rv.correct([0.0], [0.0], [1], "decoupled_token_is")

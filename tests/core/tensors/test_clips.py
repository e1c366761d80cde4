"""Sequence-level and dual clips. A clip binds exactly where autograd finds no gradient."""

import random

import pytest
import torch

import rlvitals as rv
from rlvitals.integrations.micro_batch import MicroBatch
from tests.core.tensors.reference import LAYOUTS, NAN, arrange, assert_summarises, options

LOW, HIGH, DUAL = 0.1, 0.15, 1.4


def without_gradient(d, advantages, level, low, high, dual):
    """Which of one sequence's tokens give no gradient, although they have an advantage."""
    d = torch.tensor(d, dtype=torch.float64, requires_grad=True)
    advantages = torch.tensor(advantages, dtype=torch.float64)
    ratio = (d if level == "token" else d - d.detach() + d.mean().detach()).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))
    loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual), loss)
    (gradient,) = torch.autograd.grad(loss.sum(), d)
    return ((gradient == 0) & (advantages != 0)).double().tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("per_token", [False, True])
def test_clip_fractions_count_the_tokens_without_a_gradient(device, layout, level, per_token):
    rng, lengths = random.Random(0), [9, 0, 40, 3, 1] * 3
    centres, signs = [-0.3, 0, 0.02, 0.25, 0.6] * 3, [1] * 5 + [-1] * 5 + [0, 1, -1, 0, -1]
    d = [[rng.gauss(c, 0.1) for _ in range(n)] for c, n in zip(centres, lengths, strict=True)]
    mask = [[i % 7 != 2 for i in range(n)] for n in lengths]
    advantages = [
        [rng.choice([-2, 0, 1]) if per_token else sign for _ in row]
        for sign, row in zip(signs, d, strict=True)
    ]
    found = rv.policy_stats(
        *[
            arrange(layout, rows, device=device, padding=0)
            for rows in (d, [[0] * n for n in lengths], mask)
        ],
        advantages=arrange(layout, advantages, device=device) if per_token else signs,
        clip=(LOW, HIGH),
        level=level,
        dual_clip=DUAL,
        **options(layout, d, device),
    ).summaries()

    clips = {
        "clipfrac": (LOW, HIGH, 99),
        "clipfrac_low": (LOW, 99, 99),
        "clipfrac_high": (1, HIGH, 99),
        "clipfrac_dual": (1, 99, DUAL),
    }
    for name, bounds in clips.items():
        expected = []
        for *rows, counts in zip(d, advantages, mask, strict=True):
            counted = [[v for v, c in zip(row, counts, strict=True) if c] for row in rows]
            expected += without_gradient(*counted, level, *bounds)
        assert 0 < sum(expected) < len(expected)
        assert_summarises(found[name], expected, 1e-9, name)


def test_gspo_does_not_clip_tokens_whose_ratios_cancel():
    d = torch.tensor([[0.01, -0.01, 0.02, -0.02]] * 2)
    arguments = {"advantages": [1, -1], "clip": (3e-4, 4e-4)}
    for level, clipped, outside in (("token", 0.5, 1), ("sequence", 0, 0)):
        found = rv.policy_stats(d, 0 * d, d != 0, level=level, **arguments).summaries()
        assert (found["clipfrac"].mean, found["ratio_outside_fraction"].mean) == (clipped, outside)
        assert "clipfrac_dual" not in found


def test_a_non_finite_token_takes_no_part_in_its_sequences_ratio():
    d = torch.tensor([[0.5, NAN, 0.5]])
    stats = rv.policy_stats(d, torch.zeros(1, 3), torch.ones(1, 3), advantages=1, level="sequence")
    assert_summarises(stats.summaries()["clipfrac"], [1, NAN, 1], 0)


def test_the_dual_clip_is_counted_apart():
    d = torch.tensor([1, 1.5, 5, 8]).log()
    found = rv.policy_stats(d, 0 * d, d >= 0, advantages=-1, dual_clip=3).summaries()
    assert (found["clipfrac_dual"].mean, found["clipfrac"].mean) == (0.5, 0)


def test_three_of_eight_weights_are_capped():
    x = torch.tensor([0.9, 1, 1.1, 1.2, 1.3, 3, 5, 40]).log()
    fixed = rv.correct(x, 0 * x, torch.ones(8), rv.Correction(rv.Weights("token", 2)))
    assert fixed.stats.summaries()["weight_truncated_fraction"].mean == 0.375


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"level": "group"}, 'Give "token", or "sequence"'),
        ({"dual_clip": 0.2, "advantages": 1}, "above 1"),
        ({"dual_clip": NAN, "advantages": 1}, "above 1"),
        ({"dual_clip": 3}, "Pass advantages"),
    ],
)
def test_a_bad_clip_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rv.policy_stats(*torch.ones(3, 2, 2), **arguments)


@pytest.mark.parametrize("whole", [True, False])
def test_a_trainers_shard_keeps_its_lags_but_is_not_taken_for_a_sequence(whole):
    old = torch.zeros(2, 2)
    found = MicroBatch(
        mask=old + 1,
        whole_sequences=whole,
        logp=torch.tensor([[3.0, 0], [3, -3]]),
        old_logp=old,
        rollout_logp=old,
        lag=torch.tensor([[1, 0], [0, 0]]),
        advantages=-torch.ones(2, 1),
        weight_truncated=torch.tensor([[True], [False]]),
        level="sequence",
        dual_clip=3,
    ).stats().summaries()  # fmt: skip
    assert {lag: part.count for lag, part in found["k3"].by["lag"].items()} == {"0": 3, "1": 1}
    assert found["weight_truncated_fraction"].mean == 0.5
    of_sequences = {"clipfrac": 0, "clipfrac_dual": 0.5, "ratio_outside_fraction": 0.5}
    means = {name: found[name].mean for name in of_sequences if name in found}
    assert means == (of_sequences if whole else {})

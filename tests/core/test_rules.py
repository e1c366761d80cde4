"""Describing a correction, in our terms or verl's."""

import math

import pytest
import torch

import rlvitals as rv
from rlvitals import Correction, Reject, Weights
from tests.support.needs import shared_json


def _check(correction, expected):
    batch = shared_json("data/real_batch.json")
    old, rollout = (
        [torch.tensor(row, dtype=torch.float64) for row in batch[f"{name}_logprobs"]]
        for name in ("old", "rollout")
    )
    fixed = rv.correct(old, rollout, [torch.ones_like(row) for row in old], correction)
    assert [int(row.sum()) for row in fixed.mask] == expected["kept_tokens"]
    weight_sum = expected.get("weight_sum", sum(batch["length"]))
    assert float(torch.cat(fixed.weights).sum()) == pytest.approx(weight_sum, rel=1e-6)
    summaries = fixed.stats.summaries()
    for name in {"rejection_fraction", "seq_rejection_fraction", "effective_sample_size"}:
        if name in expected:
            assert summaries[name].mean == pytest.approx(expected[name], abs=1e-6), name


def test_every_verl_correction_keeps_the_same_tokens_and_weights():
    cases = shared_json("data/real_batch_verl.json")["corrections"]
    assert len(cases) == 19
    for case in cases:
        _check(Correction.from_verl(case["config"]), case)


def test_every_verl_preset_keeps_the_same_tokens_and_weights():
    presets = shared_json("data/real_batch_verl.json")["presets"]
    assert len(presets) == 19
    for name, case in presets.items():
        assert Correction.preset(name) == Correction.from_verl(case["config"])
        _check(Correction.preset(name), case)


def test_the_trust_region_proposal_s_presets():
    assert Correction.preset("decoupled_k1_rs") == Correction(None, [Reject("seq_abs_k1", 0.001)])
    assert Correction.preset("bypass_pg_k3_rs") == Correction(None, [Reject("seq_mean_k3", 0.01)])


def test_verl_s_band_bounds_the_inverse_ratio():
    config = {"rollout_rs": "token_k1, seq_sum_k1", "rollout_rs_threshold": "0.25_2, 4"}
    expected = (Reject("token_ratio", 4, 0.5), Reject("seq_ratio", 4, 0.25))
    assert Correction.from_verl(config).reject == expected


def test_normalising_by_one_is_not_normalising_by_the_mean():
    assert len({Weights("token", normalize=True), Weights("token", normalize=1)}) == 2


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: Weights("tokens"), "Did you mean token"),
        (lambda: Weights("token", 2, 0.5), 'mode="clip"'),
        (lambda: Weights("token", mode="zero"), "Give lower="),
        (lambda: Weights("token", 1, 2, "clip"), "Make lower the smaller"),
        (lambda: Weights("token", float("nan")), "Give a number"),
        (lambda: Weights("token", normalize=0.0), "positive number"),
        (lambda: Reject("seq_mean_k4", 1), "Did you mean seq_mean_k"),
        (lambda: Reject("token_k1", 2), "token_ratio"),
        (lambda: Reject("seq_mean_k3"), "Give upper="),
        (lambda: Reject("seq_mean_k3", -1), "not negative"),
        (lambda: Reject("seq_mean_k3", "0.01"), "Give a number"),
        (lambda: Reject("veto", 2, 1), "only upper"),
        (lambda: Reject("veto_low", 1e-4), "only lower"),
        (lambda: Reject("geo_ratio", 0.001), "Try upper=1.001"),
        (lambda: Correction(reject=[Reject("veto", 1), Reject("veto", 2)]), "stricter"),
        (lambda: Correction(reject="veto"), "such as"),
        (lambda: Correction.preset("decoupled_geo"), "Did you mean decoupled_geo_rs"),
        (lambda: Correction.from_verl({"rollout_rs": "token_k2"}), "one each"),
        (
            lambda: Correction.from_verl({"rollout_is": "token", "rollout_is_threshold": "2_1"}),
            "lower_upper",
        ),
    ],
)
def test_an_impossible_rule_names_the_cure(make, cure):
    with pytest.raises((ValueError, TypeError), match=cure):
        make()


def test_an_empty_list_is_a_batch_of_no_sequences():
    fixed = rv.correct([], [], [], Correction(reject=[Reject("group_mean_k3", 0.1)]), groups=[])
    assert (fixed.weights, fixed.mask) == ([], [])
    assert fixed.stats.label({"task": []}, ids=[]).summaries()["k3"].mean is None


@pytest.mark.parametrize("upper", [1.001, 1.1, 1.25, 10, 100])
def test_a_symmetric_band_keeps_both_of_its_ends(upper):
    x = torch.tensor([math.log(upper), -math.log(upper)], dtype=torch.float64)
    rule = Correction(reject=[Reject("token_ratio", upper)])
    assert rv.correct(x, 0 * x, torch.ones(2), rule).mask.tolist() == [1, 1]

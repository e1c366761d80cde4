"""A finding quotes the setting that confirms it, and no other. The tokens are really sampled."""

from functools import cache

import pytest

import rlvitals as rv
from rlvitals.diagnosis.settings import with_settings
from tests.core.diagnosis.small_model import sample

VERL = "actor_rollout_ref.rollout."
FAULTS = {
    "temperature": {"temperature": 0.7},
    "raw": {"temperature": 0.7, "trainer_temperature": 0.7, "raw_logprobs": True},
    "top_p": {"top_p": 0.8},
    "top_k": {"top_k": 5},
    "penalty": {"presence_penalty": 1.0},
    "none": {},
}


@cache
def diagnosed(fault):
    return rv.diagnose(rv.Rollouts(**sample(**FAULTS[fault])))


@pytest.mark.parametrize(
    ("fault", "confirming", "others"),
    [
        ("temperature", {"temperature": 0.7}, {"top_p": 0.8}),
        ("temperature", {f"{VERL}temperature": 0.7}, {f"{VERL}val_kwargs.temperature": 0}),
        ("temperature", {"rollout_temperature": 0.7}, {"temperature": 1.0}),
        ("temperature", {"generation_kwargs.temperature": 0.56, "temperature": 0.8}, {}),
        ("temperature", {"gconfig.temperature": 0.7, "actor.temperature": 1.0}, {}),
        ("temperature", {}, {"gconfig.temperature": 0.7, "actor.temperature": 0.7}),
        ("temperature", {}, {"generation_kwargs.temperature": 1.0, "temperature": 0.7}),
        ("temperature", {}, {"temperature": 0.6}),
        ("temperature", {}, {"temperature": 1.0, "eval.temperature": 0.7}),
        ("temperature", {}, {"judge.sampling.temperature": 0.7, "eval_temperature": 0.7}),
        ("temperature", {}, {"temperature": "0.7 <b>"}),
        ("temperature", {}, {"temperature": 0.7, "(cut)": True}),
        ("raw", {f"{VERL}temperature": 0.7}, {f"{VERL}logprobs_mode": "raw_logprobs"}),
        ("raw", {}, {f"{VERL}temperature": 0.7, f"{VERL}logprobs_mode": "processed_logprobs"}),
        ("top_p", {"top_p": 0.8}, {"top_k": 0, "temperature": 0.8}),
        ("top_p", {}, {"top_p": 1.0, f"{VERL}val_kwargs.top_p": 0.8}),
        ("top_p", {}, {"top_p": 0.95}),
        ("top_p", {}, {"top_p": 0.8, "generation_kwargs.top_p": None}),
        ("top_k", {"top_k": 5}, {"top_p": 1.0, "min_p": None}),
        ("top_k", {}, {"top_k": -1}),
        ("penalty", {"presence_penalty": 1.0}, {"repetition_penalty": 1.0}),
        ("penalty", {}, {"repetition_penalty": 1.0, "length_penalty": 2.0}),
        ("none", {}, {"temperature": 0.7, "top_p": 0.8}),
    ],
)
def test_only_a_setting_that_fits_is_quoted(fault, confirming, others):
    before = diagnosed(fault)
    causes = {"raw": "temperature", "top_p": "truncated_sampling", "top_k": "truncated_sampling"}
    assert before.cause == causes.get(fault, fault)
    finding = with_settings(before, [confirming | others]).findings[0]
    assert finding.settings == confirming
    assert all(f"`{key}={value}`" in finding.evidence for key, value in confirming.items())
    assert bool(confirming) == (finding.evidence != before.findings[0].evidence)


def test_launches_that_disagree_confirm_nothing():
    configs = [{"temperature": 0.7}, {"temperature": 1.0}]
    assert with_settings(diagnosed("temperature"), configs).findings[0].settings == {}

"""Each cause is named from a batch that was sampled under it, and no healthy batch is blamed."""

import numpy as np
import pytest

import rlvitals as rv
from tests.core.diagnosis.small_model import sample

SEEDS = range(3)


def findings(batch, **more):
    return rv.diagnose(rv.Rollouts(**batch, **more)).findings


def causes(batch, **more):
    return [finding.cause for finding in findings(batch, **more)]


def identical(batch):
    batch["rollout_logp"] = batch["logp"]


def probabilities(batch):
    batch["rollout_logp"] = np.exp(batch["rollout_logp"])


def negated(batch):
    batch["logp"] = -batch["logp"]


def shifted(batch):
    batch["rollout_logp"] = np.roll(batch["rollout_logp"], 1, axis=1)


def reordered(batch):
    batch["rollout_logp"] = batch["rollout_logp"][::-1]


def two_tokens_merged(batch):
    for row, position in ((1, 12), (6, 20), (9, 25)):
        batch["logp"][row, position:-1] = batch["logp"][row, position + 1 :]


def tool_output_counted(batch):
    batch["logp"][:, 20:26] = -np.random.default_rng(0).exponential(5, (16, 6))
    batch["rollout_logp"][:, 20:26] = 0


def end_token_appended(batch):
    ends = np.arange(16), batch["mask"].sum(1) - 1
    batch["logp"][ends], batch["rollout_logp"][ends] = np.linspace(-12, -4, 16), 0


BUGS = [
    (identical, "identical"),
    (probabilities, "not_logprobs"),
    (negated, "not_logprobs"),
    (shifted, "shift"),
    (reordered, "order"),
    (two_tokens_merged, "retokenised"),
    (tool_output_counted, "filler"),
    (end_token_appended, "last_token"),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("bug", "cause"), BUGS)
def test_a_bookkeeping_bug_is_the_only_finding(bug, cause, seed):
    batch = sample(seed)
    bug(batch)
    assert causes(batch) == [cause]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_p": 0.9}, "truncated_sampling"),
        ({"top_k": 5}, "truncated_sampling"),
        ({"temperature": 0.6, "raw_logprobs": True}, "unreported_sampling"),
        ({"presence_penalty": 1.0}, "penalty"),
        ({"forgets_from": 30}, "position"),
        ({"other_prompt": True}, "prompt"),
        ({"staleness": 0.5}, "weights"),
    ],
)
def test_a_sampler_fault_comes_first(settings, cause, seed):
    assert causes(sample(seed, **settings))[0] == cause


@pytest.mark.parametrize("temperature", [0.6, 0.8, 1.3])
@pytest.mark.parametrize("raw", [False, True])
def test_the_temperature_is_estimated_whichever_side_lacks_it(temperature, raw):
    scale = temperature if raw else 1.0
    (found,) = findings(
        sample(temperature=temperature, trainer_temperature=scale, raw_logprobs=raw)
    )
    assert (found.cause, found.estimate) == ("temperature", pytest.approx(temperature, rel=0.05))
    assert ("processed_logprobs" in found.fix) == raw


def test_a_second_fault_is_found_after_the_first_is_repaired():
    batch = sample(temperature=0.7)
    shifted(batch)
    assert causes(batch) == ["shift", "temperature"]


@pytest.mark.parametrize("temperature", [1.0, 0.6, 0.3])
def test_a_healthy_batch_is_not_blamed(temperature):
    settings = {"temperature": temperature, "trainer_temperature": temperature}
    assert {causes(sample(seed, **settings))[0] for seed in range(10)} == {"none"}


def test_a_hundred_times_the_tokens_are_not_blamed():
    assert causes(sample(responses=1600)) == ["none"]


def test_coarse_rounding_is_not_taken_for_other_weights():
    diagnosis = rv.diagnose(rv.Rollouts(**sample(responses=200, logit_offset=100)))
    assert diagnosis.k3 > 0.005
    assert diagnosis.cause == "unknown"
    assert "large logits" in diagnosis.findings[0].evidence


def test_the_lag_tells_slight_staleness_from_rounding():
    lag = np.arange(64) % 2
    batch = sample(responses=64, staleness=0.2 * lag)
    assert causes(batch)[0] in ("none", "unknown")
    (found,) = findings(batch, lag=lag)
    assert found.cause == "weights"
    assert "stale" in found.evidence


@pytest.mark.parametrize("logit_offset", [0, 100])
def test_a_fault_is_traced_to_one_sampler(logit_offset):
    samplers = np.arange(32) % 4
    batch = sample(responses=32, staleness=1.0 * (samplers == 3), logit_offset=logit_offset)
    found = findings(batch, labels={"sampler": samplers})[0]
    assert (found.cause, found.where) == ("weights", {"sampler": "3"})


def test_one_extreme_token_is_a_tail_and_no_cause():
    batch = sample()
    batch["rollout_logp"][3, 10] -= 10
    diagnosis = rv.diagnose(rv.Rollouts(**batch))
    assert diagnosis.cause == "none"
    assert "tail" in diagnosis.notes[0]


def test_the_zero_that_a_shift_pads_in_is_no_second_fault():
    batch = sample(responses=64)
    batch["mask"][np.argsort(batch["logp"][:, 0])[:8], 1:] = False
    batch["rollout_logp"] = np.pad(batch["rollout_logp"][:, :-1], ((0, 0), (1, 0)))
    assert causes(batch) == ["shift"]

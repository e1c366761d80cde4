"""Failures that no one series shows: a collapse, a slice, a component or an evaluation."""

import json

import msgspec
import pytest
import torch
from typer.testing import CliRunner

import rlvitals as rv
from rlvitals import wire
from rlvitals.readings import Readings
from rlvitals.summary import Summary
from rlvitals_service import cli
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.rules import parts, slices
from rlvitals_service.alerts.state import PooledStep, RoleState
from tests.support.needs import shared_file

HEALTHY = {"reward": 0.6, "entropy": 0.5, "truncated_fraction": 0.02}
COLLAPSED = {"reward": 0, "entropy": 8, "truncated_fraction": 1}


def of(watched, rule):
    return [alert for alert in watched.alerts() if alert.rule == rule]


@pytest.mark.parametrize("good_steps", [3, 50])
def test_a_collapse_is_critical_and_ends_with_recovery(watched, good_steps):
    watched.around(good_steps, **HEALTHY)
    watched.steps(40, lambda _: COLLAPSED)
    [alert] = of(watched, "collapse")
    assert (alert.severity, alert.first_step, alert.state) == ("critical", good_steps, "firing")
    assert alert.step <= good_steps + 3 < alert.latest_step
    watched.around(10, **HEALTHY)
    assert [each.resolution for each in of(watched, "collapse")] == ["recovered"]


@pytest.mark.parametrize(
    "later",
    [
        {"reward": 0, "zero_advantage_fraction": 1},
        {"reward": 1, "zero_advantage_fraction": 1, "entropy": 0.01, "response_length": 50},
    ],
    ids=["a broken reward function", "a task that is learnt"],
)
def test_what_has_another_explanation_is_no_collapse(watched, later):
    before = HEALTHY | {"zero_advantage_fraction": 0.2, "response_length": 300}
    watched.around(40, **before)
    watched.steps(60, lambda _: before | later)
    assert of(watched, "collapse") == []


@pytest.mark.parametrize(("earlier", "in_a_row"), [((), 2), ((15, 22, 31), 4)])
def test_a_few_hard_prompts_in_a_row_are_no_collapse(watched, earlier, in_a_row):
    for step in range(60):  # Each step has one prompt.
        stats = {"reward": float(step not in earlier), "entropy": 0.5, "zero_advantage_fraction": 0}
        if 40 <= step < 40 + in_a_row:
            stats = {"reward": 0, "entropy": 0.01, "zero_advantage_fraction": 1}
        watched.store.step(step, stats)
    assert of(watched, "collapse") == []


@pytest.mark.parametrize("every", [1, 5, 10])
@pytest.mark.parametrize("sign", [{"truncated_fraction": 1}, {"grad_norm": 0}])
def test_a_dead_run_is_caught_within_15_steps(watched, every, sign):
    for step in range(every, 61, every):
        watched.store.step(step, {"reward": 0, **sign})
    [alert] = of(watched, "collapse")
    assert (alert.step <= 15, alert.state) == (True, "firing")


@pytest.mark.parametrize(("lucky", "is_dead"), [({4}, True), (range(0, 30, 3), False)])
def test_one_lucky_step_does_not_hide_a_dead_run(watched, lucky, is_dead):
    for step in range(30):
        watched.store.step(step, {"reward": 0.002 * (step in lucky), "truncated_fraction": 1})
    assert [alert.step < 15 for alert in of(watched, "collapse")] == [True] * is_dead


def test_a_collapse_names_the_update_that_began_it(watched):
    watched.around(40, approxkl=0.001, **HEALTHY)
    watched.around(1, approxkl=1.1, **HEALTHY)
    watched.steps(30, lambda _: COLLAPSED | {"approxkl": 1e-6})
    [alert] = of(watched, "collapse")
    assert "It began with a large update" in alert.message


@pytest.mark.parametrize(
    ("run", "by_step"), [("dead_13", 15), ("incident_47", 35), ("healthy_17", 0)]
)
def test_collapse_on_real_runs(run, by_step):
    path = shared_file(f"data/real_runs/{run}.jsonl")
    result = CliRunner().invoke(cli.app, ["backtest", "--json", "--fail-on", "never", str(path)])
    [found] = json.loads(result.stdout)["runs"]
    steps = [alert["step"] for alert in found["alerts"] if alert["rule"] == "collapse"]
    assert [step <= by_step for step in steps] == ([True] if by_step else [])


def scored(watched, rates, rollouts=64):
    """Rewards of 0 or 1, by environment."""
    by = {
        name: {"sum": sum(watched.rng.random() < rate for _ in range(rollouts)), "count": rollouts}
        for name, rate in rates.items()
    }
    total = {field: sum(part[field] for part in by.values()) for field in ("sum", "count")}
    return {"reward": total | {"by": {"env": by}}}


def test_one_failing_environment_of_five_is_named(watched):
    rates = dict.fromkeys("abcde", 0.6)
    watched.steps(51, lambda _: scored(watched, rates))
    watched.steps(30, lambda _: scored(watched, rates | {"c": 0}))
    [alert] = watched.alerts()
    assert (alert.rule, alert.suspects, alert.first_step) == ("slice", [{"env": "c"}], 51)
    assert alert.step <= 57
    watched.steps(10, lambda _: scored(watched, rates))
    assert [each.resolution for each in watched.alerts()] == ["recovered"]


def test_one_small_environment_of_twenty_is_named(watched):
    rates = {f"e{n}": 0.4 for n in range(20)}
    watched.steps(50, lambda _: scored(watched, rates, rollouts=16))
    watched.steps(15, lambda _: scored(watched, rates | {"e7": 0}, rollouts=16))
    assert [alert.suspects for alert in watched.alerts()] == [[{"env": "e7"}]]


def test_a_fall_in_every_slice_names_none(watched):
    for count, rate in [(50, 0.6), (30, 0)]:
        watched.steps(count, lambda _, r=rate: scored(watched, dict.fromkeys("abcde", r)))
    assert [alert.rule for alert in watched.alerts()] == ["reward"]


@pytest.mark.parametrize("rollouts", [1, 16])
def test_a_hundred_healthy_slices_raise_nothing(watched, rollouts):
    rates = {f"e{n}": n / 100 for n in range(100)}
    watched.steps(150, lambda _: scored(watched, rates, rollouts))
    assert watched.alerts() == []


def test_a_growing_label_keeps_the_state_bounded():
    state = RoleState({"another rule's": Track()})
    for step in range(40):
        by = {"prompt": {f"{step}-{n}": Summary(8, n % 8) for n in range(64)}}
        stats = {"reward": Summary(512, 224, by=by)}
        assert slices.SLICE.detect(PooledStep("trainer", step, stats), state) is None
    assert len(state.tracks) == parts.MAX_SERIES + 1


def test_a_component_fails_while_another_holds(watched):
    for count, correct in [(50, 0.5), (20, 0)]:
        watched.around(
            count, **{"reward/correct": correct, "reward/format": 1, "reward/std": correct}
        )
    [alert] = watched.alerts()
    assert (alert.rule, alert.metric, alert.first_step) == (
        "reward_component",
        "reward/correct",
        50,
    )
    assert "reward/std" not in alert.message


@pytest.mark.parametrize(
    ("metric", "values", "fires"),
    [
        ("accuracy", [0.5, 0.05], True),
        ("gsm8k/pass@1", [48, 50, 51, 5], True),
        ("error_rate", [0.1, 0.1, 0.6], True),
        ("aime_accuracy", [0.2, 0.3, 0.13, 0.27, 0.17, 0.3, 0.1], False),
        ("loss", [0.5, 0.5, 0.05], False),
        ("reward_std", [0.5, 0.5, 0.05], False),
    ],
)
def test_only_a_known_score_that_worsens_alerts(watched, metric, values, fires):
    for n, value in enumerate(values):
        watched.store.step(20 * n, {metric: value}, role="eval")
    assert [a.metric for a in of(watched, "evaluation")] == ([metric] if fires else [])


@pytest.mark.parametrize(("metric", "fires"), [("eval/accuracy", True), ("accuracy", False)])
def test_an_evaluation_among_the_trainers_metrics_is_known_by_its_name(watched, metric, fires):
    for score in [0.5, 0.52, 0.05, 0.06]:
        watched.around(9, reward=0.6)
        watched.around(1, reward=0.6, **{metric: score})
    assert [(a.metric, a.state) for a in watched.alerts()] == [(metric, "firing")] * fires


def test_reward_that_rises_while_evaluation_falls(watched):
    for n in range(12):
        watched.around(10, reward=0.4 + 0.04 * n)
        watched.store.step(watched.step, {"accuracy": 0.6 - 0.03 * n}, role="eval")
    [alert] = watched.alerts()
    assert "Training reward rose" in alert.message
    assert "reward hacking" in alert.message


def test_an_old_nan_hides_no_new_one(watched):
    watched.steps(80, lambda _: {"extra": "NaN", "k3": 0.001})
    watched.steps(20, lambda _: {"extra": "NaN", "k3": "NaN"})
    assert [(a.metric, a.step) for a in of(watched, "nonfinite")] == [("extra", 0), ("k3", 80)]
    assert [each.state for each in watched.notifications] == ["firing", "firing"]


@pytest.mark.parametrize(
    ("reward", "said", "unsaid"), [(1, "easy", "too hard"), (0, "hard", "too easy")]
)
def test_equal_rewards_are_too_easy_or_too_hard(watched, reward, said, unsaid):
    watched.around(40, reward=0.5, zero_advantage_fraction=0.3)
    watched.steps(10, lambda _: {"reward": reward, "zero_advantage_fraction": 1})
    [alert] = of(watched, "zero_advantage")
    assert (f"too {said}" in alert.message, unsaid in alert.message) == (True, False)


def test_a_fault_past_token_40_goes_from_the_tensors_to_an_alert_on_long_responses(watched):
    torch.manual_seed(0)
    mask = torch.arange(100) < torch.tensor([12, 24, 30, 100]).repeat(16)[:, None]
    for step in range(24):
        logp = 0.04 * torch.randn(mask.shape)
        logp[:, 40:] *= 10 if step >= 20 else 1
        stats = rv.mismatch_stats(logp, torch.zeros(mask.shape), mask)
        record = wire.to_record(step, Readings(stats.summaries()), last=True)
        watched.store.push(msgspec.to_builtins(record))
    [alert] = of(watched, "k3")
    assert (alert.step, alert.suspects) == (20, [{"response_length": "64-127"}])

"""The shapes that real failures take, and the changes that healthy runs go through."""

import random

import pytest

from rlvitals_service.alerts.backtest import replay
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.cli.loading import load_file
from tests.support.needs import shared_file


def push(watched, **series):
    """One bare number for each metric and step, from step 0."""
    rows = iter(zip(*series.values(), strict=True))
    steps = len(next(iter(series.values())))
    watched.steps(steps, lambda _: dict(zip(series, next(rows), strict=True)))
    return sorted(watched.alerts(), key=lambda alert: alert.step)


def noisy(values, spread=0.1):
    rng = random.Random(0)
    return [value * rng.lognormvariate(0, spread) for value in values]


def geometric(start, end, steps):
    return [start * (end / start) ** (step / steps) for step in range(steps)]


@pytest.mark.parametrize(
    ("rule", "metric", "usual", "bad"),
    [
        ("entropy", "entropy", 0.9, 0.005),
        ("response_length", "response_length", 400, 12),
        ("response_length", "response_length", 400, 2000),
        ("grad_norm", "grad_norm", 3, 10_000),
        ("ref_k3", "ref_k3", 0.01, 10),
        ("ref_k3", "ref_k3", 0.0001, 0.1),
        ("abs_log_ratio", "abs_log_ratio", 0.01, 1),
        ("k3", "k2", 0.0005, 0.005),
    ],
)
def test_a_jump_is_one_alert_that_ends_with_it(watched, rule, metric, usual, bad):
    [alert] = push(watched, **{metric: noisy([usual] * 50 + [bad] * 30 + [usual] * 20)})
    assert (alert.rule, alert.metric, alert.resolution) == (rule, metric, "recovered")
    assert (alert.first_step, alert.step <= 52) == (50, True)
    assert (alert.baseline, alert.value) == pytest.approx((usual, bad), rel=0.3)


def test_k2_is_watched_only_where_there_is_no_k3_and_under_its_own_name(watched):
    rise = [0.001] * 30 + [0.02] * 5
    assert push(watched, k3=[0.001] * 30 + [0.002] * 5, k2=rise) == []
    [alert] = push(watched, k2=rise)
    assert alert.message.startswith("k2 0.02 ")


def test_a_climb_from_the_first_step_is_caught_and_dated_from_its_start(watched):
    [alert] = push(watched, k3=noisy([0.001 + 0.00032 * step for step in range(60)]))
    assert (alert.step < 35, alert.first_step < 12, alert.baseline < 0.002) == (True, True, True)


@pytest.mark.parametrize("end", [2, 8])
def test_entropy_that_drifts_up_over_a_thousand_steps(watched, end):
    [alert] = push(watched, entropy=noisy(geometric(0.4, end, 1000)))
    assert (alert.rule, alert.value < 2) == ("entropy", True)


@pytest.mark.parametrize("before_dip", [2, 7])
def test_an_earlier_dip_does_not_hide_a_collapse(watched, before_dip):
    start = [0.9] * before_dip + [0.07, 0.03, 0.5] + [0.9] * (23 - before_dip)
    last = push(watched, reward=[*start, 0.4, 0.25, 0.1] + [0] * 11)[-1]
    assert (last.state, last.first_step, last.step <= 28) == ("firing", 26, True)


@pytest.mark.parametrize(
    ("metric", "opening", "bad"),
    [
        ("reward", [0.9, 0.75, 0.95], 0),
        ("entropy", [0.18, 0.15, 0.24], 8),
        ("truncated_fraction", [0.1, 0.02, 0], 1),
        ("response_length", [53], 2.5),
    ],
)
def test_a_collapse_in_the_first_steps(watched, metric, opening, bad):
    [alert] = push(watched, **{metric: opening + [bad] * 6})
    assert (alert.first_step, alert.step) == (len(opening), len(opening) + 3)


def test_a_share_too_large_to_double(watched):
    [alert] = push(watched, truncated_fraction=noisy([0.6] * 40) + [1] * 5)
    assert (alert.first_step, alert.step <= 42) == (40, True)


@pytest.mark.parametrize(
    ("run", "onset", "steps_per_point"),
    [(14, 216, 1), (27, 20, 10), (46, 70, 5), (47, 20, 5), (50, 135, 5), (52, 70, 5)],
)
def test_a_real_failure_is_caught_within_three_logged_points(store, run, onset, steps_per_point):
    load_file(store.database, shared_file(f"data/real_runs/incident_{run}.jsonl"))
    with store.database.read() as tx:
        alerts = replay(tx, f"incident_{run}", AlertConfig()).alerts
    assert any(0 <= alert.step - onset <= 3 * steps_per_point for alert in alerts)


def test_a_limit_that_is_passed_often_but_never_twice_in_a_row(watched):
    [alert] = push(watched, rejection_fraction=[0.255, 0.255, 0.255, 0.32] * 13)
    assert (alert.state, alert.step, alert.value) == ("firing", 19, 0.32)


def test_a_small_batch_that_stays_past_a_limit(watched):
    start = [0, 0.5, 0.75, 0, 0.75, 0.5, 1, 1, 0.5, 0.75, 0.5, 0.5, 0.75, 0.75, 1, 0.5, 0.25]
    [alert] = push(watched, zero_advantage_fraction=start + [1] * 40)
    assert (17 <= alert.step < 29, alert.baseline < 0.8) == (True, True)


def test_one_step_far_past_a_limit_fires_at_once(watched):
    [alert] = push(watched, approxkl=[0, 4.8] * 10)
    assert (alert.state, alert.step) == ("firing", 1)


def test_steps_with_no_update_are_not_the_usual_level(watched):
    [alert] = push(watched, approxkl=[0, 0.0003] * 20 + [0, 0.1])
    assert (alert.step, alert.baseline) == (41, 0.0003)


@pytest.mark.parametrize(
    ("metric", "values"),
    [
        ("entropy", geometric(0.5, 0.05, 80)),
        ("entropy", geometric(0.15, 0.45, 600)),
        ("response_length", geometric(200, 2000, 150)),
        ("grad_norm", [0] * 20 + [5] * 20 + [300, 5, 400] + [5, 0, 0] * 10),
        ("ref_k3", [0, *geometric(1e-5, 0.1, 25)] + [0.1] * 30 + [8] + [0.1] * 10),
        ("reward", random.Random(0).choices([-2, -1, 0, 1, 2], k=400)),
    ],
)
def test_what_healthy_runs_do(watched, metric, values):
    assert push(watched, **{metric: noisy(values)}) == []


def test_a_rank_fifty_steps_late_raises_one_alert(watched, store):
    def send(step, rank, rate):
        store.step(step, watched.masked(rate), rank=rank, world_size=2)

    for step in range(100):
        send(step, 0, 0.02)
        if step < 30:
            send(step, 1, 0.02)
        elif step >= 80:
            send(step - 50, 1, 0.8)
        store.wait(200)
    assert [(alert.step, alert.state) for alert in watched.alerts()] == [(30, "firing")]


def test_a_rule_with_a_metric_replaces_the_built_in_one_of_its_name():
    config = AlertConfig.model_validate({"rules": {"grad_norm": {"metric": "gnorm", "above": 9}}})
    [signal] = config.rules_for("run")["grad_norm"].signals
    assert (signal.metric.name, signal.detector.limit) == ("gnorm", 9)


def test_a_keener_rule_on_entropy_rises_still_allows_a_healthy_fall():
    config = AlertConfig.model_validate({"rules": {"entropy": {"min_ratio": 1.5}}})
    detectors = [each.detector for each in config.rules_for("run")["entropy"].signals]
    assert {each.falling: each.min_ratio for each in detectors} == {False: 1.5, True: 6}


def test_a_limit_on_k3_holds_for_k2_too():
    config = AlertConfig.model_validate({"rules": {"k3": {"above": 5}}})
    signals = config.rules_for("run")["k3"].signals
    limits = {each.metric.name: each.detector.limit for each in signals if each.detector.limit}
    assert limits == {"k3": 5, "k2": 5}

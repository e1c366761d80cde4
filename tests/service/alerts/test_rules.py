"""Each rule fires on its fault, and not on the noise before it."""

import pytest

from rlvitals_service.alerts.backtest import replay
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.cli.loading import load_file
from tests.support.needs import shared_file

FAULTS = [
    ("mask_rate", "rejection_fraction", 0.02, 0.12),
    ("zero_weight", "zero_weight_fraction", 0.02, 0.12),
    ("k3", "k3", 0.0005, 0.005),
    ("approxkl", "approxkl", 0.002, 0.02),
    ("clipfrac", "clipfrac", 0.02, 0.2),
    ("effective_sample_size", "effective_sample_size", 0.85, 0.4),
    ("entropy", "entropy", 0.4, 2),
    ("reward", "reward", 0.7, 0.1),
    ("reward", "reward", -2, -5),
    ("truncation", "truncated_fraction", 0.02, 0.4),
    ("invalid_rollouts", "invalid_fraction", 0.01, 0.15),
    ("zero_advantage", "zero_advantage_fraction", 0.3, 0.85),
]


@pytest.mark.parametrize(("rule", "metric", "usual", "bad"), FAULTS)
def test_a_lasting_fault_is_one_alert_that_ends_with_it(watched, rule, metric, usual, bad):
    watched.around(60, **{metric: usual})
    watched.around(300, **{metric: bad})
    [alert] = watched.alerts()
    assert (alert.rule, alert.metric, alert.state) == (rule, metric, "firing")
    assert (60 <= alert.step <= 62, alert.first_step) == (True, 60)
    assert (alert.baseline, alert.value) == pytest.approx((usual, bad), rel=0.2)

    watched.around(60, **{metric: usual})
    [alert] = watched.alerts()
    assert (alert.resolution, 360 < alert.resolved_step < 380) == ("recovered", True)
    assert [each.state for each in watched.notifications] == ["firing", "resolved"]


def test_a_one_step_spike_fires_on_its_step(watched):
    for count, rate in [(40, 0.02), (1, 0.3), (20, 0.02)]:
        watched.steps(count, lambda _, rate=rate: watched.masked(rate))
    assert [(a.step, a.state) for a in watched.alerts()] == [(40, "resolved")]


@pytest.mark.parametrize(("steps", "caught_by"), [(60, 0.12), (2000, 0.16)])
def test_a_ramp_is_caught_however_slow(watched, steps, caught_by):
    watched.steps(80, lambda _: watched.masked(0.02, 256))
    rates = iter(0.02 + 0.23 * step / steps for step in range(steps))
    watched.steps(steps, lambda _: watched.masked(next(rates), 256))
    [alert] = watched.alerts()
    assert 0.02 + 0.23 * (alert.step - 80) / steps < caught_by


def test_a_rate_that_is_too_high_from_the_first_step(watched):
    watched.steps(10, lambda _: watched.masked(0.7))
    [alert] = watched.alerts()
    assert (alert.step, alert.severity, alert.baseline) == (2, "critical", None)
    assert "above the limit of 30%" in alert.message


def test_a_steady_high_rate_and_a_rare_rejected_sequence_are_healthy(watched):
    watched.steps(300, lambda _: watched.masked(0.15), run="steady")
    watched.steps(300, lambda _: watched.masked(0.005, sequences=16), run="small")
    assert watched.alerts() == []


def test_touching_more_sequences_without_losing_more_tokens_is_no_masking(watched):
    for touched in (100, 400):
        stats = {
            "rejection_fraction": {"sum": 200, "count": 10**5},
            "seq_rejection_fraction": {"sum": touched, "count": 512},
        }
        watched.steps(30, lambda _, stats=stats: stats)
    assert watched.alerts() == []


def test_nonfinite_values_name_their_metric_and_rank(watched):
    watched.steps(1, lambda rank: {"loss": "NaN" if rank == 2 else 1.0}, ranks=4)
    watched.steps(4, lambda rank: {"loss": 1.0}, ranks=4)
    [alert] = watched.alerts()
    assert (alert.rule, alert.metric, alert.state) == ("nonfinite", "loss", "resolved")
    assert (alert.value, alert.suspects) == (1, [{"rank": "2"}])


def test_a_late_record_raises_nonfinite_again_only_for_a_step_that_was_clean(watched, store):
    for value in (1.0, "NaN", *[1.0] * 6):
        watched.steps(1, lambda _, value=value: {"loss": value})
    store.step(1, {"reward": 1.0}, last=False)
    assert [alert.state for alert in watched.alerts()] == ["resolved"]
    store.step(2, {"loss": "NaN"}, last=False)
    assert watched.alerts()[-1].state == "firing"


@pytest.mark.parametrize(
    ("metric", "stretches", "severity"),
    [
        ("grad_norm", [(3, 1.0), (20, "NaN")], "critical"),
        ("grad_norm", [(3, 1.0), (19, "NaN"), (1, 1.0), (2, "NaN")], "warning"),
        ("grad_norm", [(22, "NaN")], "warning"),
        ("my_score", [(3, 1.0), (20, "NaN")], "warning"),
    ],
)
def test_only_updates_that_stay_nonfinite_are_critical(watched, metric, stretches, severity):
    for steps, value in stretches:
        watched.steps(steps, lambda _, value=value: {metric: value})
    [alert] = watched.alerts()
    assert (alert.rule, alert.severity) == ("nonfinite", severity)
    assert ("no finite value for 20" in alert.message) == (severity == "critical")


def test_a_late_record_that_amends_the_latest_step_is_judged(watched, store):
    watched.around(30, rejection_fraction=0.02)
    assert watched.alerts() == []
    store.step(29, {"rejection_fraction": 0.9})
    assert [alert.step for alert in watched.alerts()] == [29]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_absurd_values_stop_no_alerts(watched):
    for value in (1e308, -1e308, 0, 1e-320):
        watched.steps(20, lambda _, v=value: dict.fromkeys([fault[1] for fault in FAULTS], v))
    watched.steps(5, lambda _: watched.masked(0.9), run="other")
    assert "other" in [alert.run for alert in watched.alerts()]


@pytest.mark.parametrize(
    ("run", "begins"),
    [
        ("collapse", 56),
        ("truncation_jump", 153),
        ("healthy_verl", None),
        ("healthy_trl", None),
        ("noisy_small_batch", None),
    ],
)
def test_public_runs(store, run, begins):
    load_file(store.database, shared_file(f"data/public_runs/{run}.jsonl"))
    with store.database.read() as tx:
        steps = [alert.step for alert in replay(tx, run, AlertConfig()).alerts]
    if begins:
        assert begins <= steps[0] <= begins + 10
    else:
        assert [step for step in steps if step < 480] == []


@pytest.mark.parametrize(
    ("metric", "usual", "bad"),
    [("reward", 0.6, 0), ("truncated_fraction", 0.02, 0.9), ("entropy", 0.4, 8)],
)
def test_a_gross_fault_is_caught_before_it_can_become_the_baseline(watched, metric, usual, bad):
    watched.around(7, **{metric: usual})
    watched.around(5, **{metric: bad})
    assert [alert.metric for alert in watched.alerts()] == [metric]


@pytest.mark.parametrize(("metric", "start", "end"), [("k3", 0.001, 0.08), ("reward", 0.8, 0.1)])
def test_a_drift_over_hundreds_of_steps_is_caught(watched, metric, start, end):
    for step in range(0, 900, 10):
        watched.around(10, **{metric: start * (end / start) ** (step / 900)})
    assert [alert.metric for alert in watched.alerts()] == [metric]


def test_a_warm_up_a_lone_failure_and_a_reward_near_zero_are_healthy(watched):
    for step in range(100):
        watched.around(1, approxkl=0.0005 + 0.008 * min(1, step / 50) ** 2, reward=step != 70)
    rewards = iter([-0.002] * 50 + [-0.004] * 50)
    watched.steps(100, lambda _: {"reward": next(rewards)}, run="near zero")
    assert watched.alerts() == []


def test_a_spike_that_a_late_rank_brings_is_caught(watched, store):
    watched.steps(30, lambda _: watched.masked(0.02), ranks=2)
    for rank, rate in [(0, 0.02), (1, 0.9)]:
        for step in (30, 31, 32):
            stats = watched.masked(rate if step == 30 else 0.02)
            store.step(step, stats, rank=rank, world_size=2)
        store.wait(200)
    assert [(alert.step, alert.suspects) for alert in watched.alerts()] == [(30, [{"rank": "1"}])]


def test_a_fault_that_keeps_returning_does_not_flap(watched):
    watched.around(30, rejection_fraction=0.02)
    for _ in range(20):
        watched.around(1, rejection_fraction=0.25)
        watched.around(5, rejection_fraction=0.02)
    assert [alert.state for alert in watched.alerts()] == ["resolved", "firing"]


@pytest.mark.parametrize("sequences", [8, 16])
@pytest.mark.parametrize(
    ("metric", "chance"),
    [
        ("rejection_fraction", 0.005),
        ("rejection_fraction", 0.15),
        ("invalid_fraction", 0.01),
        ("truncated_fraction", 0.01),
    ],
)
def test_a_bare_share_of_a_tiny_batch_is_quiet_until_a_real_fault(
    watched, metric, chance, sequences
):
    def share(chance):
        return {metric: sum(watched.rng.random() < chance for _ in range(sequences)) / sequences}

    watched.steps(300, lambda _: share(chance))
    watched.steps(10, lambda _: share(0.9))
    [alert] = watched.alerts()
    assert 300 <= alert.step <= 303


@pytest.mark.parametrize(("sequences", "fires"), [(16, False), (1024, True)])
def test_token_counts_tell_one_lost_sequence_from_many(watched, sequences, fires):
    watched.steps(60, lambda _: _tokens_only(watched.masked(0, sequences)))
    tokens = watched.masked(0, sequences)["rejection_fraction"]["count"]
    lost = tokens // (25 if fires else 10)  # 4% of a large batch, or a long one of 16 sequences.
    watched.steps(1, lambda _: {"rejection_fraction": {"sum": lost, "count": tokens}})
    assert [alert.step for alert in watched.alerts()] == [60] * fires


def test_the_token_fraction_alone_names_a_rank_that_loses_a_tenth(watched):
    watched.steps(60, lambda _: _tokens_only(watched.masked(0.002, 256)), ranks=4)
    rates = [0.002, 0.002, 0.1, 0.002]
    watched.steps(1, lambda rank: _tokens_only(watched.masked(rates[rank], 256)), ranks=4)
    assert [(alert.step, alert.suspects) for alert in watched.alerts()] == [(60, [{"rank": "2"}])]


@pytest.mark.parametrize(("steps", "rate"), [(1, 0.3), (3, 0.06)])
def test_a_bare_share_that_was_always_zero_still_fires(watched, steps, rate):
    watched.around(40, rejection_fraction=0)
    watched.around(steps, rejection_fraction=rate)
    assert [alert.step for alert in watched.alerts()] == [39 + steps]


def _tokens_only(stats):
    return {"rejection_fraction": stats["rejection_fraction"]}

"""The rule on slow steps, and the search for a slowdown behind it."""

import random

import pytest

from rlvitals_service.alerts.detectors.slowdown import find_slowdown
from tests.support.alerts import Watched


@pytest.fixture
def watched(store):
    return Watched(store)


def timed(watched, count, phases, ranks=1, **others):
    """`phases` gives the seconds in each phase, or is called with the rank to give them."""

    def stats(rank):
        given = phases(rank) if callable(phases) else phases
        return {f"seconds/{name}": value for name, value in given.items()} | others

    watched.steps(count, stats, ranks)


def slow_alerts(watched):
    found = [alert for alert in watched.alerts() if alert.rule == "slow_step"]
    return sorted(found, key=lambda alert: alert.step)


def first_found(seconds):
    return next((n for n in range(len(seconds)) if find_slowdown(seconds[: n + 1])), None)


@pytest.mark.parametrize("noise", [0.02, 0.15, 0.5])
@pytest.mark.parametrize("period", [2, 3, 4, 5, 7, 10, 25])
def test_noise_warm_up_and_periodic_work_are_no_slowdown(noise, period):
    rng = random.Random(period)
    seconds = [20 * rng.lognormvariate(0, noise) + 200 * (n % period == 0) for n in range(1, 400)]
    assert first_found([900.0, 100.0, *seconds]) is None


@pytest.mark.parametrize(("period", "within"), [(1, 6), (2, 8), (4, 14), (8, 26)])
def test_a_slowdown_shows_even_if_only_some_steps_generate(period, within):
    rng = random.Random(0)
    generate = [(20 if n < 100 else 40) * rng.gauss(1, 0.05) for n in range(140)]
    found = first_found([1 + each * (n % period == 0) for n, each in enumerate(generate)])
    assert 100 < found < 100 + within


def test_it_names_the_phase_and_recovers_and_sees_a_relapse(watched):
    usual = {"generate": 20, "reward": 2, "update": 8}
    timed(watched, 30, usual, response_length=300)
    timed(watched, 30, usual | {"reward": 25}, response_length=300)
    (alert,) = slow_alerts(watched)
    assert alert.message.startswith(
        "Steps take 53 s since step 30, from 30 s. The phase reward grew from 2 s to 25 s. "
        "Responses are no longer than before. Check the reward functions"
    )
    assert (alert.metric, alert.value, alert.baseline) == ("seconds/reward", 25, 2)
    assert (alert.severity, alert.state, alert.last_good_step) == ("warning", "firing", None)
    timed(watched, 10, usual)
    timed(watched, 8, usual | {"update": 40})
    ended, again = slow_alerts(watched)
    assert (ended.resolution, again.metric) == ("recovered", "seconds/update")


def test_saves_evaluations_and_the_critics_warm_up_raise_nothing(watched):
    timed(watched, 20, {"generate": 20, "update_critic": 8})
    usual = {"generate": 20, "update_critic": 8, "update": 15, "step": 44}
    timed(watched, 20, usual)
    timed(watched, 20, usual | {"save": 30, "step": 74, "evaluate": 100})
    assert watched.alerts() == []


def test_longer_responses_are_said_and_hide_no_later_fault(watched):
    timed(watched, 30, {"generate": 20, "reward": 1, "update": 9}, response_length=300)
    timed(watched, 40, {"generate": 32, "reward": 1, "update": 13}, response_length=450)
    (alert,) = slow_alerts(watched)
    assert "Longer responses explain it: they went from 300 to 450 tokens." in alert.message
    assert alert.severity == "info"
    assert not [a for each in watched.notifications for a in each.alerts if a.rule == "slow_step"]
    timed(watched, 8, {"generate": 32, "reward": 60, "update": 13}, response_length=520)
    _, fault = slow_alerts(watched)
    assert (fault.severity, fault.metric) == ("warning", "seconds/reward")
    assert "from 450 to 520 tokens, which is too little to explain it" in fault.message


@pytest.mark.parametrize(("ranks", "wait"), [(2, 30), (8, 30), (8, 0)])
def test_the_slow_rank_is_named_and_not_the_phase_in_which_others_wait(watched, ranks, wait):
    timed(watched, 20, {"generate": 20, "update": 10}, ranks)
    slow, waiting = {"generate": 50, "update": 10}, {"generate": 20, "update": 10 + wait}
    timed(watched, 8, lambda rank: slow if rank == 1 else waiting, ranks)
    (alert,) = slow_alerts(watched)
    assert alert.message.startswith(
        "Steps take 60 s since step 20, from 30 s. The phase generate grew from 20 s to 50 s on "
        "rank 1, and takes 20 s elsewhere. Check"
    )
    assert (alert.metric, alert.suspects) == ("seconds/generate", [{"rank": "1"}])


def test_no_rank_is_blamed_if_either_could_be_waiting(watched):
    timed(watched, 20, {"a": 20, "b": 10}, 2)
    timed(watched, 8, lambda rank: {"a": 20 + 30 * rank, "b": 40 - 30 * rank}, 2)
    (alert,) = slow_alerts(watched)
    assert "may be waiting for another" in alert.message
    assert alert.suspects == []


def test_untimed_growth_is_said_to_be_so_and_stays_out_of_other_incidents(watched):
    timed(watched, 40, {"generate": 20, "step": 25}, grad_norm=1)
    timed(watched, 8, {"generate": 20, "step": 60}, grad_norm=500)
    (alert,) = slow_alerts(watched)
    assert "The time outside the timed phases grew from 5 s to 40 s." in alert.message
    assert len({each.incident for each in watched.alerts()}) == 2

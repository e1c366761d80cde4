"""A firing alert keeps judging, and people are told again when that matters."""

import random

import pytest

from rlvitals_service.alerts.backtest import replay
from rlvitals_service.alerts.incidents import Incidents
from rlvitals_service.alerts.lifecycle import Lifecycle
from rlvitals_service.alerts.model import Alert, FirstReport
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.notify.message import details, headline
from tests.support.alerts import Watched


def told(watched):
    watched.alerts()
    return [(each.state, each.severity, each.reason) for each in watched.notifications]


def k3_by_rank(watched, count, bad, level=0.05):
    def stats(rank):
        mean = (level if rank in bad else 0.001) * watched.rng.gauss(1, 0.05)
        return {"k3": {"sum": 1000 * mean, "count": 1000}}

    watched.steps(count, stats, ranks=4)


@pytest.mark.parametrize(
    ("metric", "levels"), [("k3", (0.001, 0.004, 2)), ("rejection_fraction", (0.02, 0.07, 0.42))]
)
def test_a_second_rise_is_told_and_the_first_is_kept(watched, metric, levels):
    for count, level in zip((50, 100, 20), levels, strict=True):
        watched.steps(count, lambda _, level=level: {metric: level})
    [alert] = watched.alerts()
    assert [each.reason for each in watched.notifications] in ([None, "worse"], [None, "critical"])
    assert (alert.value, alert.latest_value) == pytest.approx(levels[1:])
    assert alert.step < 60 and alert.last_good_step == 49
    assert f"at step {alert.step}" in alert.initial.message
    assert "at step 150" in details(watched.notifications[-1])


def test_an_alert_moves_to_the_rank_that_is_bad_now(watched):
    k3_by_rank(watched, 30, [])
    k3_by_rank(watched, 15, [1])
    watched.alerter.acknowledge(watched.alerts()[0].id)
    k3_by_rank(watched, 2, [])
    k3_by_rank(watched, 12, [3])
    [alert] = watched.alerts()
    assert (alert.suspects, alert.initial.suspects) == ([{"rank": "3"}], [{"rank": "1"}])
    assert "Rank 3" in alert.message and not alert.acknowledged
    assert told(watched) == [("firing", "warning", None), ("firing", "warning", "suspect")]
    k3_by_rank(watched, 10, [])
    assert [(a.state, a.suspects) for a in watched.alerts()] == [("resolved", [{"rank": "3"}])]


def test_noise_tells_nobody_again_and_is_seldom_explained(watched, monkeypatch):
    explained, explain = [], SeriesRule.explain
    monkeypatch.setattr(SeriesRule, "explain", lambda *a: explained.append(1) or explain(*a))
    rng = random.Random(1)
    watched.around(40, k3=0.001)
    watched.steps(400, lambda _: {"k3": 0.05 * rng.lognormvariate(0, 0.4)})
    assert told(watched) == [("firing", "warning", None)]
    assert 400 / 10 < len(explained) < 400 / 4


def test_severity_follows_the_steps_and_an_acknowledgement_lapses(watched, store):
    watched.around(40, rejection_fraction=0.02)
    watched.around(5, rejection_fraction=0.2)
    number = watched.alerts()[0].id
    assert watched.alerter.acknowledge(number).acknowledged
    assert not watched.alerter.acknowledge(number, acknowledged=False).acknowledged
    watched.alerter.acknowledge(number)
    watched.around(5, rejection_fraction=0.8)
    assert [(a.severity, a.acknowledged) for a in watched.alerts()] == [("critical", False)]
    watched.around(40, rejection_fraction=0.2)
    assert [(a.severity, a.escalated) for a in watched.alerts()] == [("warning", True)]
    with store.database.read() as tx:
        assert replay(tx, "r", watched.settings.alerts).alerts[0].severity == "critical"
    watched.around(1, rejection_fraction=0.8)
    assert told(watched) == [("firing", "warning", None), *[("firing", "critical", "critical")] * 2]


def test_a_critical_cause_takes_the_lead_from_an_earlier_warning(watched):
    watched.around(50, truncated_fraction=0.02, rejection_fraction=0.02)
    watched.around(20, truncated_fraction=0.6, rejection_fraction=0.02)
    watched.around(3, truncated_fraction=0.6, rejection_fraction=0.93)
    assert told(watched) == [("firing", "warning", None), ("firing", "critical", "critical")]
    assert headline(watched.notifications[-1]) == "Critical: mask_rate on r (trainer)"
    assert [(a.leads, a.last_good_step) for a in watched.alerts()] == [(False, 49), (True, 49)]


@pytest.mark.parametrize(("steps_between", "lead"), [(6, "mask_rate"), (0, "nonfinite")])
def test_a_nan_leads_only_what_had_not_fired_before_it(watched, steps_between, lead):
    watched.around(60, rejection_fraction=0.02, loss=1)
    watched.around(steps_between, rejection_fraction=0.93, loss=1)
    watched.steps(6, lambda _: {"rejection_fraction": 0.93, "loss": "NaN"})
    alerts = watched.alerts()
    assert {alert.rule for alert in alerts} == {"mask_rate", "nonfinite"}
    assert [(alert.rule, alert.last_good_step) for alert in alerts if alert.leads] == [(lead, 59)]


@pytest.mark.parametrize(("on_a_fresh_batch", "last_good_step"), [(0.0, 59), (0.001, 60)])
def test_drift_across_steps_blames_the_update_before(watched, on_a_fresh_batch, last_good_step):
    for drift in [0.001] * 30 + [2]:
        watched.around(1, approxkl=on_a_fresh_batch)
        watched.around(1, approxkl=drift)
    [alert] = watched.alerts()
    assert (alert.first_step, alert.last_good_step) == (61, last_good_step)


def test_a_cause_that_has_recovered_still_leads_its_symptoms(watched):
    watched.around(40, approxkl=0.001, reward=0.8, k3=0.001)
    watched.around(1, approxkl=2, reward=0.8, k3=0.001)
    watched.around(8, approxkl=0.001, reward=0.8, k3=0.001)
    watched.around(10, approxkl=0.001, reward=0.1, k3=0.05)
    alerts = watched.alerts()
    assert {alert.incident for alert in alerts} == {alerts[0].id}
    assert [(a.rule, a.state) for a in alerts if a.leads] == [("approxkl", "resolved")]
    last = watched.notifications[-1]
    assert (last.state, last.alerts[0].rule) == ("firing", "approxkl")
    assert details(last).startswith("Recovered at step")
    assert {alert.last_good_step for alert in alerts} == {39}


def test_a_flapping_rule_does_not_grow_an_incident(store):
    rules = {name: {"metric": name, "above": 1} for name in ("steady", "flaps")}
    watched = Watched(store, alerts={"rules": rules})
    for _ in range(10):
        watched.steps(2, lambda _: {"steady": 2, "flaps": 2})
        watched.steps(26, lambda _: {"steady": 2, "flaps": 0})
    assert [(a.rule, a.recurrences) for a in watched.alerts()] == [("steady", 0), ("flaps", 9)]
    assert len(watched.notifications) == 1


def test_all_of_a_rule_s_alerts_agree_on_its_mute(watched):
    for _ in range(2):
        watched.around(40, rejection_fraction=0.02)
        watched.around(1, rejection_fraction=0.4)
    first, second = watched.alerts()
    watched.alerter.mute(first.id, 3600)
    assert all(alert.muted_until for alert in watched.alerts())
    watched.alerter.mute(second.id, 0)
    assert not any(alert.muted_until for alert in watched.alerts())


def test_a_live_job_notifies_of_what_an_imported_run_left_firing(watched):
    watched.steps(10, lambda _: watched.masked(0.9), imported=True)
    assert told(watched) == []
    watched.steps(5, lambda _: watched.masked(0.9))
    assert [alert.resolution for alert in watched.alerts()] == ["relaunched", None]
    assert told(watched) == [("firing", "critical", None)]


def test_a_harmless_condition_is_one_alert_until_it_does_harm():
    lifecycle = Lifecycle(Incidents(), ["k3"])
    for step, is_harmless in [(40, True), (80, True), (400, True), (440, False)]:
        fields = {"metric": "k3", "value": 1.0, "baseline": 0.1, "first_step": step}
        alert = Alert(
            **fields,
            **{"run": "r", "role": "trainer", "attempt": 0, "rule": "k3", "step": step},
            severity="warning",
            message="",
            initial=FirstReport("warning", "", []),
            fired_at=step,
        )
        said = Explanation(**fields, summary="", advice="", is_harmless=is_harmless)
        lifecycle.raise_alert(alert, said, 1.0)
        lifecycle.settle(step)
        [firing] = lifecycle.incidents.firing("trainer").values()
        lifecycle.update(firing, AlertUpdate("recovered"), step, step + 4)
        lifecycle.settle(step)
    assert [(alert.step, alert.recurrences) for alert in lifecycle.raised] == [(40, 2), (440, 0)]
    assert [each.at for each in lifecycle.notifications] == [40, 40, 440, 440]


def test_a_rank_whose_records_come_fifty_steps_late_gets_one_alert(watched, store):
    def push(step, rank, rate):
        store.step(step, watched.masked(rate), rank=rank, world_size=2)

    for step in range(150):
        push(step, 0, 0.02)
        if step < 40:
            push(step, 1, 0.02)
        elif step >= 90:
            push(step - 50, 1, 0.8)
        store.wait(130)
    with store.database.read() as tx:
        backlog = replay(tx, "r", watched.settings.alerts).alerts
    for alerts in (watched.alerts(), backlog):
        assert [(a.rule, a.state, a.suspects) for a in alerts] == [
            ("mask_rate", "firing", [{"rank": "1"}])
        ]


def test_late_ranks_of_one_step_do_not_count_as_further_steps(watched, monkeypatch):
    def end(step, ranks):
        for rank in ranks:
            mean = 0.05 if step == 30 and rank == 0 else 0.001
            watched.store.step(step, {"k3": mean}, rank=rank, world_size=12)
            watched.alerts()

    watched.steps(30, lambda _: {"k3": 0.001}, ranks=12)
    end(30, range(4))
    watched.store.wait(121)
    [alert] = watched.alerts()
    explained, real = [], SeriesRule.explain
    monkeypatch.setattr(SeriesRule, "explain", lambda *given: explained.append(1) or real(*given))
    end(30, range(4, 12))
    assert (alert.step, explained) == (30, [])

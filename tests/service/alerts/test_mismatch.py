"""Alerts from rollouts, which are really sampled from made-up distributions."""

import time

import numpy as np
import pytest

from rlvitals.rollouts import Response
from rlvitals_service.alerts import backtest, blocks
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.notify.message import details, headline
from tests.support.alerts import Watched

ROUNDING = 0.02


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def sample(rng, count=16, temperature=1.0, noise=ROUNDING, shift=0, reasons=("random",)):
    logits = rng.normal(0, 1, (count, 80, 24)) * rng.uniform(1, 5, (count, 80, 1))
    trainer = log_softmax(logits)
    sampler = log_softmax((logits + rng.normal(0, noise, logits.shape)) / temperature)
    tokens = (sampler + rng.gumbel(size=logits.shape)).argmax(axis=-1)[..., None]
    p, q = (np.take_along_axis(each, tokens, -1)[..., 0] for each in (trainer, sampler))
    return [
        Response(
            logp=p[row].astype(np.float32),
            rollout_logp=np.roll(q[row], shift).astype(np.float32),
            mask=np.ones(80, bool),
            reasons=reasons,
            index=row,
        )
        for row in range(count)
    ]


class Run(Watched):
    """Each step's k3 is that of its responses, and the alerts are judged after every push."""

    def __init__(self, store, rollouts_first=True, **settings):
        super().__init__(store, **settings)
        self.rollouts_first, self.draws, self.sender = rollouts_first, np.random.default_rng(0), {}

    def train(self, steps, stats=None, **fault):
        for _ in range(steps):
            responses = sample(self.draws, **fault)
            k3 = {"k3": float(np.mean([each.k3 for each in responses]))}
            pushes = [
                (self.store.upload, responses),
                (self.store.step, k3 if stats is None else k3 | stats),
            ]
            for push, body in pushes if self.rollouts_first else pushes[::-1]:
                push(self.step, body, **self.sender)
                self.alerts()
            self.step += 1

    def of(self, rule):
        return [alert for alert in self.alerts() if alert.rule == rule]


@pytest.fixture(params=[True, False], ids=["rollouts-first", "statistics-first"])
def run(store, request):
    return Run(store, request.param)


@pytest.mark.parametrize("count", [16, 6])
def test_a_launch_fault_is_named_within_three_steps(run, count):
    run.train(3, temperature=0.7, count=count)
    (alert,) = run.of("mismatch")
    assert (alert.cause, alert.severity, alert.first_step) == ("temperature", "warning", 0)
    assert "since the launch" in alert.message
    assert "cause: temperature" in headline(run.notifications[-1])


def test_rollouts_that_come_after_the_run_has_finished_do_not_repeat_its_alert(store):
    run = Run(store)
    run.train(3, temperature=0.7)
    store.now = time.time()
    store.push(closed=True)
    for step in range(3, 7):
        run.alerter.check_liveness()
        store.upload(step, sample(run.draws, temperature=0.7))
        assert [alert.resolution for alert in run.of("mismatch")] == ["finished"]


def test_the_sampler_that_a_fault_is_confined_to_is_the_suspect(store):
    run = Run(store)
    for step in range(3):
        responses = sample(run.draws) + sample(run.draws, temperature=0.7)
        for row, response in enumerate(responses):
            response.index, response.labels = row, {"sampler": "ab"[row // 16]}
        store.upload(step, responses)
    (alert,) = run.of("mismatch")
    assert (alert.cause, alert.suspects) == ("temperature", [{"sampler": "b"}])


def test_a_shift_replaces_the_advice_to_check_the_temperature(run):
    run.train(4, shift=1)
    assert {(alert.rule, alert.cause) for alert in run.alerts()} == {
        ("mismatch", "shift"),
        ("k3", "shift"),
    }
    assert not any("trainer's temperature" in alert.message for alert in run.alerts())
    assert "Cause: shift." in details(run.notifications[-1])


def test_an_alert_that_joins_a_notified_incident_fires_with_its_cause(run):
    run.train(4, {"rejection_fraction": {"sum": 10**5, "count": 10**5}}, shift=1)
    (alert,) = run.of("mask_rate")
    assert alert.step > run.notifications[0].alerts[0].step
    assert "Cause: shift." in alert.initial.message


def test_a_later_fault_is_notified_once_with_its_cause_and_then_resolves(run):
    run.train(15)
    assert run.alerts() == []
    run.train(8, temperature=0.7)
    assert {(a.rule, a.cause) for a in run.alerts()} >= {
        ("k3", "temperature"),
        ("mismatch", "temperature"),
    }
    (told,) = run.notifications
    assert told.alerts[0].cause == "temperature"
    assert run.of("mismatch")[0].last_good_step == 14
    run.train(15)
    assert {alert.resolution for alert in run.alerts()} == {"recovered"}
    with run.store.database.read() as tx:
        replayed = backtest.replay(tx, "r", AlertConfig()).alerts
    assert [(a.rule, a.step, a.cause) for a in replayed] == [
        (a.rule, a.step, a.cause) for a in run.alerts()
    ]


def test_the_cause_follows_the_latest_steps(store):
    run = Run(store)
    run.train(12)
    run.train(5, temperature=0.7)
    run.train(14, shift=1)
    assert {alert.cause for alert in run.alerts() if alert.state == "firing"} == {"shift"}
    assert "cause: shift" in headline(run.notifications[-1])


def test_rollouts_that_come_long_after_their_steps_still_give_the_cause(watched):
    watched.around(15, k3=0.0002)
    watched.around(4, k3=0.04)
    (alert,) = watched.alerts()
    assert alert.cause is None
    watched.store.upload(15, sample(np.random.default_rng(0), temperature=0.7))
    assert watched.alerts()[0].cause == "temperature"
    assert watched.notifications[-1].reason == "cause"


def test_a_notification_does_not_wait_for_rollouts_that_never_come(store):
    run = Run(store)
    run.train(15)
    run.around(2, k3=0.05)
    run.alerts()
    assert [each.alerts[0].rule for each in run.notifications] == ["k3"]


def test_weights_that_differ_are_only_info_until_k3_rises(run):
    run.train(15, noise=0.4)
    (alert,) = run.alerts()
    assert (alert.rule, alert.severity) == ("mismatch", "info")
    assert alert.cause in ("weights", "prompt")
    assert run.notifications == []
    run.train(6, noise=1.5)
    assert (run.of("mismatch")[0].severity, run.of("k3")[0].cause) == ("warning", "weights")
    assert len(run.notifications) == 1
    run.train(12, noise=0.4)
    assert [each.state for each in run.notifications] == ["firing", "resolved"]
    assert [alert.severity for alert in run.alerts() if alert.state == "firing"] == ["info"]


def test_a_standing_gap_is_not_blamed_for_a_changed_threshold(store):
    run = Run(store)
    for steps, lost in ((15, 20), (3, 250)):
        run.train(steps, {"rejection_fraction": {"sum": lost * 100, "count": 10**5}}, noise=0.4)
    (alert,) = run.of("mask_rate")
    assert alert.cause is None
    assert "changed threshold" in alert.message


def test_an_expected_cause_is_silent_and_others_are_not(store):
    run = Run(store, alerts={"rules": {"mismatch": {"expect": ["temperature"]}}})
    run.train(5, temperature=0.7)
    assert run.alerts() == []
    run.train(4, shift=1)
    assert [alert.cause for alert in run.of("mismatch")] == ["shift"]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"mismatch": {"expect": ["temprature"]}}, "no cause temprature. Did you mean temperature"),
        ({"k3": {"expect": ["shift"]}}, "k3 takes no expect"),
        ({"mine": {"metric": "a", "above": 1, "expect": ["shift"]}}, "mine takes no expect"),
    ],
)
def test_a_wrong_expect_is_a_clear_error(rules, words):
    with pytest.raises(ValueError, match=words):
        AlertConfig(rules=rules)


def test_a_relaunch_is_judged_afresh(run):
    run.train(5, temperature=0.7)
    run.step, run.sender = 0, {"attempt": 1}
    run.train(2, shift=1)
    first, second = run.of("mismatch")
    assert (first.cause, first.state) == ("temperature", "resolved")
    assert (second.cause, second.state, second.step, second.attempt) == ("shift", "firing", 0, 1)


def test_neither_stray_batches_nor_the_worst_responses_raise_an_alert(store):
    run = Run(store, alerts={"rules": {"k3": {"enabled": False}}})
    for _ in range(3):
        store.upload(run.step, sample(run.draws, shift=1, reasons=("worst_k3",)))
        run.train(4)
        run.train(2, temperature=0.7)
    assert run.alerts() == []


def test_each_response_of_a_long_run_is_diagnosed_once():
    history, diagnosed = blocks.DiagnosisHistory(0), 0
    for upload in range(4 * 1000):
        if history.add(upload + 1, upload // 4, responses=4, tokens=400):
            diagnosed += history.block.responses
            history.conclude([], is_healthy=True, k3=0.001)
    assert diagnosed == 16 * (1000 + 1 + 2)  # The launch's steps are pooled as they come.


def test_a_policy_that_loops_leads_its_symptoms(watched):
    def stats(share):
        counted = {"sum": round(share * 256), "count": 256}
        return lambda _: {"repetition_fraction": counted, "truncated_fraction": counted}

    watched.steps(30, stats(0.01))
    watched.steps(5, stats(0.4))
    alerts = {alert.rule: alert for alert in watched.alerts()}
    assert set(alerts) == {"repetition", "truncation"}
    assert alerts["repetition"].leads
    assert alerts["repetition"].message.startswith("Responses that loop 40% at step 3")

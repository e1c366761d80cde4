"""Grouping, restarts, rollbacks, muting and the config."""

from functools import partial

import msgspec
import pytest

from rlvitals.errors import SetupError
from rlvitals_service import settings
from rlvitals_service.alerts.backtest import replay
from rlvitals_service.alerts.runner import Alerter
from rlvitals_service.clock import ListeningClock
from rlvitals_service.notify import outbox
from rlvitals_service.notify.receivers import build as build_receivers
from tests.support.alertmanager import Inbox
from tests.support.alerts import Watched

HEALTHY = {"rejection_fraction": 0.02, "k3": 0.001, "reward": 0.8}
MISMATCH = HEALTHY | {"rejection_fraction": 0.2, "k3": 0.008}


def test_related_symptoms_share_a_notification_and_a_later_fault_gets_its_own(watched):
    watched.around(40, **HEALTHY)
    watched.around(60, **MISMATCH)
    watched.around(10, **MISMATCH | {"reward": 0.1})
    watched.around(30, **HEALTHY)
    assert [alert.rule for alert in watched.alerts()] == ["mask_rate", "k3", "reward"]
    told = [(n.state, [alert.rule for alert in n.alerts]) for n in watched.notifications]
    assert told[:2] == [("firing", ["mask_rate"]), ("firing", ["reward"])]
    assert sorted(told[2:]) == [("resolved", ["mask_rate", "k3"]), ("resolved", ["reward"])]


def test_live_data_with_restarts_gives_the_same_alerts_as_a_backlog(watched, store):
    for step in range(90):
        watched.around(1, **MISMATCH if step in range(40, 50) or step > 80 else HEALTHY)
        watched.alerts()
        if step in (20, 45):
            store.reopen()
            watched.start()
    with store.database.read() as tx:
        backlog = replay(tx, "r", watched.settings.alerts).alerts
    live = watched.alerts()
    assert (len(live), len(watched.notifications)) == (4, 3)
    anonymous = lambda alerts: [msgspec.structs.replace(a, id=0, incident=0) for a in alerts]  # noqa: E731
    assert anonymous(live) == anonymous(backlog)


@pytest.mark.parametrize(("resumed_at", "state"), [(35, "resolved"), (45, "firing")])
def test_a_rollback_resolves_what_it_undid(watched, store, resumed_at, state):
    watched.around(40, rejection_fraction=0.02)
    watched.around(10, rejection_fraction=0.4)
    store.step(resumed_at, {"rejection_fraction": 0.02}, attempt=1)
    [alert] = watched.alerts()
    assert (alert.state, watched.notifications[-1].state) == (state, state)


def test_a_muted_rule_fires_but_does_not_notify(watched):
    def spike():
        watched.around(20, rejection_fraction=0.02)
        watched.around(1, rejection_fraction=0.4)
        return watched.alerts()[-1]

    first = spike()
    watched.alerter.mute(first.id, 3600)
    watched.alerter.acknowledge(first.id)
    second = spike()
    assert [each.state for each in watched.notifications] == ["firing", "resolved"]
    assert [(a.acknowledged, bool(a.muted_until)) for a in watched.alerts()] == [(1, 1), (0, 1)]
    watched.alerter.mute(second.id, 0)
    assert spike().incident == watched.notifications[-1].incident


def test_the_user_s_own_rules_and_overrides(store):
    config = {
        "rules": {
            "slow": {"metric": "seconds", "above": 100, "for_steps": 2, "advice": "Ask ops."},
            "grad": {"metric": "grad_norm", "spike": "up", "severity": "info"},
            "mask_rate": {"above": 0.1},
        },
        "overrides": [
            {"runs": "debug-*", "rules": {"slow": {"above": 500}, "mask_rate": {"enabled": False}}}
        ],
    }
    watched = Watched(store, alerts=config)
    for run in ("main", "debug-1"):
        for step in range(30):
            seconds = 200 if step in (5, 20, 21) else 50
            stats = {"seconds": seconds, "grad_norm": 30 if step == 25 else 1 + step % 3 / 10}
            store.step(step, stats | {"rejection_fraction": 0.15}, run=run)
    assert [(a.run, a.rule, a.step) for a in watched.alerts()] == [
        ("main", "mask_rate", 2),
        ("main", "slow", 21),
        ("main", "grad", 25),
        ("debug-1", "grad", 25),
    ]
    assert watched.alerts()[1].message.endswith("above the limit of 100, usually 50. Ask ops.")
    assert {each.run for each in watched.notifications} == {"main"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[alert]", "Did you mean alerts"),
        ("[alerts.rule.x]", "Did you mean rules"),
        ("[alerts.rules.mask_rat]\nenabled = false", "Did you mean mask_rate"),
        ("[alerts.rules.k3]\nabov = 1", "Did you mean above"),
        ("[alerts.rules.k3]\nbelow = 1", "takes no below"),
        ("[alerts.rules.k3]\nseverity = 'bad'", "'critical'"),
        ("[alerts.rules.x]\nmetric = 'a'", "can never fire"),
        ("[[alerts.overrides]]\nruns = '*'\nrules.entrpy.enabled = false", "Did you mean entropy"),
    ],
)
def test_a_typo_stops_start_up(tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(SetupError, match=message):
        settings.load(tmp_path / "config.toml")


@pytest.mark.parametrize(
    ("text", "idle"),
    [
        ("rules.reward.for_steps = 3", "reward"),
        ("rules.x = {metric = 'a', spike = 'up', for_steps = 3}", "x"),
        ("overrides = [{runs = '*', rules.entropy.for_steps = 3}]", "entropy"),
        ("rules.k3.for_steps = 3", None),
        ("rules.reward = {below = 0, for_steps = 3}", None),
        ("rules.reward.for_steps = 3\noverrides = [{runs = 'a', rules.reward.below = 0}]", None),
    ],
)
def test_for_steps_without_a_limit_opens_with_one_warning(tmp_path, caplog, text, idle):
    (tmp_path / "config.toml").write_text(f"[alerts]\n{text}")
    settings.load(tmp_path / "config.toml")
    warned = [message.split(",")[0] for message in caplog.messages]
    assert warned == ([f"for_steps does nothing on the alert rule {idle!r}"] if idle else [])


def test_a_limit_holds_for_as_long_as_it_is_passed_and_follows_the_config(store):
    def config(limit):
        return {"rules": {"slow": {"metric": "seconds", "above": limit, "for_steps": 25}}}

    watched = Watched(store, alerts=config(300))
    watched.around(100, seconds=600)
    assert [(alert.step, alert.state) for alert in watched.alerts()] == [(24, "firing")]
    watched = Watched(store, alerts=config(900))
    watched.step = 100
    watched.around(5, seconds=600)
    assert [alert.state for alert in watched.alerts()] == ["resolved"]


def test_an_imported_run_has_alerts_but_notifies_nobody(watched):
    watched.steps(5, lambda _: watched.masked(0.9), imported=True)
    assert (len(watched.alerts()), watched.notifications) == (1, [])


def test_an_alert_ends_when_its_metric_stops_and_fires_again_if_it_returns_bad(watched):
    watched.around(40, rejection_fraction=0.02, loss=1)
    watched.around(5, rejection_fraction=0.2, loss=1)
    watched.around(24, loss=1)
    assert [alert.state for alert in watched.alerts()] == ["firing"]
    watched.around(1, loss=1)
    [alert] = watched.alerts()
    assert (alert.state, alert.resolution, alert.resolved_step) == ("resolved", "unreported", None)
    assert "rejection_fraction then had no value for 25 steps" in alert.message
    assert [each.state for each in watched.notifications] == ["firing", "resolved"]
    watched.around(1, rejection_fraction=0.2, loss=1)
    assert [alert.state for alert in watched.alerts()] == ["resolved", "firing"]


def test_a_metric_that_is_sent_rarely_is_waited_for(store):
    watched = Watched(store, alerts={"rules": {"low": {"metric": "score", "below": 0.5}}})
    for score in (0.9, 0.1, 0.1, 0.1):
        watched.around(1, score=score, loss=1)
        watched.around(49, loss=1)
    assert [(alert.step, alert.state) for alert in watched.alerts()] == [(50, "firing")]
    watched.around(49, loss=1)
    assert [alert.resolution for alert in watched.alerts()] == ["unreported"]


def test_each_receiver_hears_when_an_incident_turns_critical(watched, store):
    for count, rate in [(40, 0.02), (10, 0.2), (10, 0.8), (10, 0.02)]:
        watched.around(count, rejection_fraction=rate)
    with Inbox() as chat, Inbox() as pager:
        loaded = settings.load(
            receivers=[
                {"type": "webhook", "name": "chat", "url": chat.url},
                {"type": "webhook", "name": "pager", "url": pager.url, "min_severity": "critical"},
            ]
        )
        receivers = build_receivers(loaded.all_receivers, loaded.link_base)
        enqueue = partial(outbox.enqueue, receivers)
        alerter = Alerter(
            store.database, loaded.alerts, loaded.step_timeout, ListeningClock(), enqueue
        )
        while alerter.turn():
            pass
        for receiver in receivers:
            courier = outbox.Courier(store.database, receiver)
            while courier.turn():
                pass
    told = [[(body["state"], body["severity"]) for body in each.bodies] for each in (chat, pager)]
    critical = [("firing", "critical"), ("resolved", "critical")]
    assert told == [[("firing", "warning"), *critical], critical]
    assert chat.bodies[1]["text"].startswith("It has turned critical.\n")
    with store.database.read() as tx:
        assert replay(tx, "r", loaded.alerts).incidents == 1

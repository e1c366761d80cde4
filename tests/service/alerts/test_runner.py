"""What may happen between the runner's read and its commit, and that reads write nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlvitals_service import worker
from rlvitals_service.alerts import storage
from rlvitals_service.alerts.rules.nonfinite import NonfiniteRule
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.store import deleting
from tests.support.alerts import Watched


@pytest.fixture
def while_explaining(monkeypatch):
    """Run an action on another thread, to its end, in the middle of the next explanation."""

    def arrange(action):
        explain, pending = SeriesRule.explain, [action]

        def interrupted(*arguments):
            if pending:
                ThreadPoolExecutor(1).submit(pending.pop()).result(timeout=20)
            return explain(*arguments)

        monkeypatch.setattr(SeriesRule, "explain", interrupted)

    return arrange


def _spike(watched):
    watched.around(20, rejection_fraction=0.02, loss=1)
    watched.alerts()
    watched.around(1, rejection_fraction=0.4, loss=1)


def test_a_push_is_stored_while_an_alert_is_explained(watched, store, while_explaining):
    _spike(watched)
    while_explaining(lambda: store.step(0, {"a": 5}, run="other"))
    assert [alert.rule for alert in watched.alerts()] == ["mask_rate"]
    assert store.log("other") == [("closed", 0)]


def test_two_sidecars_that_judge_one_step_raise_one_alert(watched, store, while_explaining):
    _spike(watched)
    other = Watched(store)
    while_explaining(other.alerts)
    [alert] = watched.alerts()
    assert watched.notifications == []
    assert [(n.incident, n.alerts[0].id) for n in other.notifications] == [(alert.id, alert.id)]


def test_a_mute_during_an_explanation_holds_for_that_alert(watched, while_explaining):
    _spike(watched)
    [first] = watched.alerts()
    _spike(watched)
    while_explaining(lambda: watched.alerter.mute(first.id, 3600))
    assert [bool(alert.muted_until) for alert in watched.alerts()] == [True, True]
    assert [each.state for each in watched.notifications] == ["firing", "resolved"]


def test_an_acknowledgement_during_an_explanation_is_kept(watched, while_explaining):
    _spike(watched)
    [first] = watched.alerts()
    watched.around(5, rejection_fraction=0.4, k3=0.5)
    while_explaining(lambda: watched.alerter.acknowledge(first.id))
    watched.around(10, rejection_fraction=0.02)
    assert [(a.rule, a.state, a.acknowledged) for a in watched.alerts()] == [
        ("mask_rate", "resolved", True),
        ("k3", "firing", False),
    ]


def test_a_run_that_is_deleted_and_begun_again_inherits_nothing(watched, store, while_explaining):
    def start_afresh():
        with store.database.write() as tx:
            deleting.delete(tx, "r")
        store.step(0, {"rejection_fraction": 0.02})

    watched.around(3, rejection_fraction=0.9)
    while_explaining(start_afresh)
    assert (watched.alerts(), watched.notifications) == ([], [])


def test_a_rule_that_overflows_stops_no_other(watched, monkeypatch):
    monkeypatch.setattr(NonfiniteRule, "detect", lambda *_: 1e300**2)
    _spike(watched)
    assert [alert.rule for alert in watched.alerts()] == ["mask_rate"]


def test_a_reader_waits_for_the_worker_and_writes_nothing_itself(watched, store, monkeypatch):
    _spike(watched)
    write, writers = store.database.write, set()

    def recorded_write():
        writers.add(threading.current_thread().name)
        return write()

    monkeypatch.setattr(store.database, "write", recorded_write)
    watched.alerter.catch_up(0.02)
    assert writers == set()
    watched.alerter.worker.start()
    watched.alerter.catch_up(60)
    with store.database.read() as tx:
        alerts = storage.load(tx)
    worker.stop([watched.alerter.worker], 20)
    assert (len(alerts), writers) == (1, {"alerts"})

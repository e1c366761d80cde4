"""Silence, missing ranks and stalls, on a clock that the test sets."""

import time

import pytest

from rlvitals_service.alerts.liveness import Heartbeats, Pace
from rlvitals_service.alerts.rules.liveness import check
from rlvitals_service.steps import Sender
from rlvitals_service.store.log import Follower


def found(heard, now, step_seconds=10, world_size=None, regular=True, **fields):
    """The rules that fire when ten steps have closed by time 0, and ranks were `heard` then."""
    pace = Pace()
    for step in range(10):
        pace.step_closed(step, *[(step - 9) * step_seconds] * 2)
    fields = {"heartbeats": True, "high_step": 9, "last_step": 9} | fields
    size = world_size or len(heard)
    senders = [Sender(0, n, n, size, 1.0, heard_at=at, **fields) for n, at in enumerate(heard)]
    failing = check(Heartbeats(senders, pace, now, 120, regular))
    return {name: [int(s["rank"]) for s in each.suspects] for name, each in failing.items()}


@pytest.mark.parametrize(
    ("heard", "now", "options", "expected"),
    [
        ([0, 0], 119, {}, {}),
        ([0, 5], 124, {}, {}),
        ([0, 5], 126, {}, {"silent": []}),
        ([0, 0], 500, {"step_seconds": 300}, {}),
        ([0, 0], 601, {"step_seconds": 300}, {"silent": []}),
        ([0, 0], 9999, {"closed": True}, {}),
        ([0, 0], 9999, {"heartbeats": False}, {}),
        ([130, 0, 130], 130, {}, {"missing_rank": [1]}),
        ([130], 130, {"world_size": 3}, {"missing_rank": [1, 2]}),
        ([119, 119], 119, {}, {}),
        ([130, 130], 130, {}, {"stalled": []}),
        ([130, 130], 130, {"regular": False}, {}),
        ([1400, 1400], 1400, {"step_seconds": 300}, {}),
        ([1600, 1600], 1600, {"step_seconds": 300}, {"stalled": []}),
    ],
)
def test_a_run_is_judged_against_its_own_pace(heard, now, options, expected):
    assert found(heard, now, **options) == expected


def test_a_relaunch_gets_time_to_start_up_but_not_for_ever():
    pace = Pace()
    for step in range(10):
        pace.step_closed(step, 10.0 * step, 10.0 * step)
    sender = Sender(1, 0, 0, 1, started=500.0, heard_at=500.0, heartbeats=True)
    pace.see_launch([sender], 500.0)
    for sender.heard_at, expected in [(4000.0, []), (4200.0, ["stalled"])]:
        assert list(check(Heartbeats([sender], pace, sender.heard_at, 120, True))) == expected


def test_the_state_of_a_run_that_is_behind_is_not_decoded(watched, store, monkeypatch):
    store.now = time.time()
    watched.around(1, loss=1)
    loads = []
    monkeypatch.setattr(Follower, "load", lambda _self, _tx, run, *_: loads.append(run))
    watched.alerter.check_liveness()
    assert loads == []
    watched.alerts()
    loads.clear()
    watched.alerter.check_liveness()
    assert loads[0] == "r"

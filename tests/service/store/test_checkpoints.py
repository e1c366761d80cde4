"""Which checkpoint is the last before a step."""

import pytest

from rlvitals.wire import PushError
from rlvitals_service.store import checkpoints


def latest(store, through_step):
    with store.database.read() as tx:
        found = checkpoints.latest(tx, "r", through_step)
    return found and (found.step, found.path)


def train(store, steps, folder, **sender):
    for step in steps:
        store.now += 1
        store.step(step, {"a": 1}, **sender)
        if step % 2 == 0:
            store.push(checkpoints=[{"step": step, "path": f"{folder}/{step}"}], **sender)


def test_it_is_the_last_at_or_before_the_step_and_outlives_a_restart(store):
    train(store, range(1, 8), "a")
    store.reopen()
    assert [latest(store, step) for step in (1, 2, 5)] == [None, (2, "a/2"), (4, "a/4")]
    assert store.log() == [("closed", step) for step in range(1, 8)]


@pytest.mark.parametrize("attempt", [0, 1])
def test_a_relaunch_supersedes_those_from_the_steps_that_it_redoes(store, attempt):
    train(store, range(1, 8), "a", started=1000)
    train(store, [3], "b", started=1007, attempt=attempt)
    assert latest(store, 99) == (2, "a/2")
    store.push(checkpoints=[{"step": 7, "path": "late"}], started=1000)
    train(store, [4], "b", started=1007, attempt=attempt)
    assert latest(store, 99) == (4, "b/4")


def test_one_that_was_overwritten_or_deleted_is_gone_in_any_order_of_arrival(store):
    store.push(checkpoints=[{"step": 9, "path": "latest", "time": 90}])
    store.push(checkpoints=[{"step": 5, "path": "latest", "time": 50}])
    store.push(checkpoints=[{"step": 4, "path": "old", "time": 40, "deleted": True}])
    store.push(checkpoints=[{"step": 2, "path": "old", "time": 20}])
    assert (latest(store, 8), latest(store, 9)) == (None, (9, "latest"))


def test_its_number_is_no_gap_among_the_records(store):
    sender = {"started": 1000, "gapless": True}
    steps = [{"step": s, "seq": 2 * s, "last": True, "stats": {"a": 1}} for s in (0, 1)]
    store.push(*steps, checkpoints=[{"step": 0, "path": "p", "seq": 1}], **sender)
    assert store.column("state") == {0: "complete", 1: "complete"}


def test_a_bad_one_is_refused_with_the_cure(store):
    with pytest.raises(PushError, match=r"checkpoints\[0\].path: .* Send text of 1 to 4,096"):
        store.push(checkpoints=[{"step": 1, "path": ""}])

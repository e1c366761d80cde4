"""Which rows the real store's log gives, and for which W&B run."""

import msgspec

from rlvitals_service.exporters.wandb.progress import ExportProgress
from rlvitals_service.store import log


def follow(store):
    progress = ExportProgress()
    with store.database.read() as tx:
        for change in log.read(tx, 0, 1000):
            progress.apply(change, max_wait=900)
            progress = msgspec.msgpack.decode(msgspec.msgpack.encode(progress), type=ExportProgress)
    return progress


def rows(store):
    return [(r.generation, r.role, r.step, r.means["a"]) for r in follow(store).ready]


def launch(store, steps, value, **fields):
    for step in steps:
        store.step(step, {"a": value}, **fields)


def test_complete_step_is_written_once_though_amended(store):
    launch(store, [1], 1)
    launch(store, [1], 3)
    assert rows(store) == [(0, "trainer", 1, 1)]


def test_resuming_where_the_last_launch_ended_keeps_the_wandb_run(store):
    launch(store, [1], 1, attempt=1)
    launch(store, [2], 2, attempt=2)
    assert rows(store) == [(0, "trainer", 1, 1), (0, "trainer", 2, 2)]


def test_rollback_of_steps_that_were_never_written_keeps_the_wandb_run(store):
    launch(store, [1], 1, attempt=1, rank=0, world_size=2)
    store.wait(0, timeout=0)
    launch(store, [1], 2, attempt=2)
    assert rows(store) == [(0, "trainer", 1, 2)]
    assert not follow(store).waiting


def test_each_relaunch_gives_one_new_wandb_run_for_all_roles(store):
    for attempt in (1, 2, 3):
        for step in (1, 2):
            launch(store, [step], attempt, attempt=attempt, role="driver")
            launch(store, [step], attempt, attempt=attempt)
    assert [(row[0], row[3]) for row in rows(store)] == [(0, 1)] * 4 + [(1, 2)] * 4 + [(2, 3)] * 4


def test_senders_without_an_attempt_give_one_new_wandb_run(store):
    launch(store, [1, 2, 3], 1, started=100)
    launch(store, [2, 3, 4], 2, started=200)
    assert [(row[0], row[2]) for row in rows(store)] == [
        *[(0, step) for step in (1, 2, 3)],
        *[(1, step) for step in (2, 3, 4)],
    ]


def test_late_step_of_the_last_launch_goes_to_its_own_wandb_run(store):
    launch(store, [1], 1, attempt=1)
    launch(store, [1], 2, attempt=2)
    spooled = {"step": 1, "last": True, "time": 1000, "stats": {"a": 1}}
    store.push(spooled, role="driver", attempt=1)
    launch(store, [1], 2, attempt=2, role="driver")
    launch(store, [1], 2, role="eval")
    assert rows(store)[2:] == [(0, "driver", 1, 1), (1, "driver", 1, 2), (1, "eval", 1, 2)]


def test_repeated_evaluation_keeps_the_wandb_run(store):
    launch(store, [5], 1, role="eval", attempt=1)
    launch(store, [5], 2, role="eval", attempt=2)
    assert rows(store) == [(0, "eval", 5, 1), (0, "eval", 5, 2)]


def test_replay_writes_a_partial_step_whose_wait_ended_before_the_rollback(store):
    launch(store, [1], 1, attempt=1, rank=0, world_size=2)
    store.wait(1000)
    store.wait(1000)
    launch(store, [1], 2, attempt=2)
    assert rows(store) == [(0, "trainer", 1, 1), (1, "trainer", 1, 2)]

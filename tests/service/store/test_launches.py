"""Relaunches, rollbacks, stray steps, wrong clocks and lost records, through plain pushes."""

import json
from itertools import chain

import msgspec
import pytest

from rlvitals_service.exporters import files
from rlvitals_service.importers import contents, upload
from rlvitals_service.intake import parse
from rlvitals_service.store import compaction, runs, streams
from rlvitals_service.store.ingest import ingest
from rlvitals_service.store.series import Window

NOW = 1_800_000_000


class Process:
    """One rank's process. It starts now, and numbers its records as the reporter does."""

    def __init__(self, store, rank=0, world_size=1, clock=0, **fields):
        store.now = max(store.now, NOW) + 0.3
        self.store, self.clock, self.seq = store, clock, 0
        self.fields = {"rank": rank, "world_size": world_size, "started": store.now + clock}
        self.fields |= fields

    def record(self, step, value, last=True, metric="a"):
        self.store.now += 0.1
        self.seq += 1
        made = {"seq": self.seq - 1, "time": self.store.now + self.clock}
        return made | {"step": step, "last": last, "stats": {metric: value}}

    def push(self, *records, **fields):
        return self.store.push(*records, **self.fields | fields)

    def step(self, *args, **kwargs):
        return self.push(self.record(*args, **kwargs))


def launch(store, world_size, **fields):
    return [Process(store, rank, world_size, **fields) for rank in range(world_size)]


def train(processes, steps, value):
    return [process.step(step, value) for step in steps for process in processes]


def shown(store, run="r"):
    return {p["step"]: (p["state"], p["count"], p["mean"]) for p in store.points("a", run=run)}


def whole(steps, count, mean):
    return dict.fromkeys(steps, ("complete", count, mean))


def described(store):
    with store.database.read() as tx:
        return runs.describe(tx, streams.of_run(tx, "r"), store.now - 120)[0]


def assert_round_trip(store):
    with store.database.read() as tx:
        stream = streams.find(tx, "r", "trainer")
    exported = store.folder / "r.jsonl"
    exported.write_bytes(b"".join(chain(*files.pushes(store.database, stream, Window(stream.id)))))
    lines = exported.read_bytes().splitlines()
    store.commit(*(json.loads(line) | {"run": "pushed"} for line in lines))
    [run] = contents.read_runs(exported, "imported")
    store.commit(*map(msgspec.to_builtins, upload.batches(run, run.entries)))
    store.wait(200)
    assert shown(store, "pushed") == shown(store, "imported") == shown(store)


def test_a_relaunch_in_the_same_attempt_waits_for_all_its_ranks(store):
    train(launch(store, 2), range(8), 1)
    first, second = launch(store, 2)
    train([first], [4, 5], 5)
    assert shown(store) == whole(range(4), 2, 1) | dict.fromkeys([4, 5], ("open", 1, 5))
    train([second], [4, 5], 7)
    assert shown(store) == whole(range(4), 2, 1) | whole([4, 5], 2, 6)
    assert store.log()[8:] == [("rollback", 4), ("closed", 4), ("closed", 5)]
    assert_round_trip(store)


def test_a_rank_that_restarts_alone_goes_on_beside_the_others(store):
    ranks = launch(store, 3)
    train(ranks, range(3), 1)
    train([Process(store, 0, 3), *ranks[1:]], range(3, 6), 2)
    assert shown(store) == whole(range(3), 3, 1) | whole(range(3, 6), 3, 2)
    assert "rollback" not in dict(store.log())


def test_a_new_process_does_not_finish_the_step_that_its_predecessor_died_in(store):
    old = launch(store, 2)
    train(old, [0], 1)
    train(old[:1], [1], 1)
    undelivered = old[1].record(1, 3)
    train(launch(store, 2), [2, 3], 1)
    store.wait(200)
    assert shown(store)[1] == ("partial", 1, 1)
    old[1].push(undelivered)
    assert shown(store)[1] == ("complete", 2, 2)


def test_a_resume_at_another_world_size_ends_where_it_ends(store):
    train(launch(store, 4), range(80), 1)
    resumed = launch(store, 2)
    for process in resumed:
        assert not process.step(0, 0.1, last=False, metric="lr").superseded
    train(resumed, range(50, 60), 2)
    assert shown(store) == whole(range(50), 4, 1) | whole(range(50, 60), 2, 2)
    assert described(store).step == store.totals().step == 59
    assert [entry for entry in store.log() if entry[0] == "rollback"] == [("rollback", 50)]
    while compaction.compact(store.database, keep=2):
        pass
    assert_round_trip(store)


@pytest.mark.parametrize("late", [False, True])
def test_default_attempts_sort_by_start_whichever_arrives_first(store, late):
    alone = Process(store, attempt=NOW)
    spool = [alone.record(step, 1) for step in range(6)]
    if not late:
        alone.push(*spool)
    assert not any(reply.superseded for reply in train(launch(store, 2), [3, 4], 2))
    assert alone.push(*spool).superseded == (3 if late else 0)
    assert shown(store) == whole(range(3), 1, 1) | whole([3, 4], 2, 2)
    assert_round_trip(store)


def test_a_chosen_attempt_is_obeyed_and_its_loser_is_told(store):
    train([Process(store, attempt=2)], range(3), 1)
    assert Process(store, attempt=1).step(1, 5).superseded == 1
    assert shown(store) == whole(range(3), 1, 1)


@pytest.mark.parametrize("by_time", [False, True])
def test_a_launch_whose_clock_was_ahead_does_not_hide_the_next(store, by_time):
    train([Process(store, clock=3600, attempt=by_time * (NOW + 3600))], range(5), 1)
    replies = train([Process(store, attempt=by_time * NOW)], [2, 3], 2)
    assert not any(reply.superseded for reply in replies)
    assert shown(store) == whole([0, 1], 1, 1) | whole([2, 3], 1, 2)
    assert_round_trip(store)


def test_a_clock_that_is_behind_is_corrected_by_sent_at(store):
    train([Process(store, attempt=NOW)], range(5), 1)
    behind = Process(store, clock=-3600, attempt=NOW - 3600)
    behind.push(behind.record(2, 2), sent_at=store.now - 3600)
    assert shown(store) == whole([0, 1], 1, 1) | whole([2], 1, 2)


@pytest.mark.parametrize(("attempt", "route"), [(0, "/v1/export"), (7, "/v1/series")])
@pytest.mark.parametrize("resume_step", [0, 3])
def test_only_starting_a_finished_run_over_warns(store, attempt, route, resume_step):
    first = Process(store)
    train([first], range(5), 1)
    first.push(closed=True)
    warnings = Process(store, attempt=attempt).step(resume_step, 2).warnings
    assert [f"{route}?run=r&role=trainer&attempt=0" in each for each in warnings] == (
        [] if resume_step else [True]
    )


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("at_once", [False, True])
def test_two_old_steps_ended_again_are_a_rollback(store, world_size, at_once):
    ranks = launch(store, world_size)
    train(ranks, range(10), 1)
    if at_once:
        for process in ranks:
            process.push(*(process.record(step, 9) for step in (4, 5, 6)))
    else:
        train(ranks, (4, 5, 6), 9)
    assert shown(store) == whole(range(4), world_size, 1) | whole((4, 5, 6), world_size, 9)
    assert store.totals().latest["a"] == (6, 9)
    assert_round_trip(store)


def test_one_old_step_or_other_metrics_only_amend(store):
    process = Process(store)
    train([process], [0, 1, 2, 3, 1, 4, 2], 1)
    for step in range(3):
        process.step(step, 1, metric="reward")
    assert store.column("count") == {0: 1, 1: 2, 2: 2, 3: 1, 4: 1}


def test_a_stray_step_finishes_no_other_and_is_taken_back_from_followers(store):
    first, second = ranks = launch(store, 2)
    train(ranks, [0, 1, 1_000_000], 1)
    train([first], [2], 1)
    assert shown(store)[2] == ("open", 1, 1)
    train([second], [2], 3)
    assert store.log()[2:] == [("closed", 1_000_000), ("replaced", 1_000_000), ("closed", 2)]
    assert (described(store).step, store.totals().latest["a"]) == (2, (2, 2))


def test_steps_that_are_far_apart_are_not_strays(store):
    train(launch(store, 2), [0, 10_000, 30_000], 1)
    assert shown(store) == whole([0, 10_000, 30_000], 2, 1)
    assert described(store).step == store.totals().step == 30_000


def test_a_gap_makes_the_steps_around_it_partial_until_it_is_filled(store):
    first, second = launch(store, 2, gapless=True)
    train([first], range(8), 1)
    made = [second.record(step, 3) for step in range(8)]
    second.push(*made[:3])
    [warning] = second.push(*made[5:]).warnings
    assert "steps from 2 to 5 are partial" in warning
    assert [step for step, point in shown(store).items() if point[0] == "partial"] == [2, 3, 4, 5]
    assert_round_trip(store)
    second.push(*made[3:5])
    assert shown(store) == whole(range(8), 2, 2)


def test_records_that_went_to_another_database_leave_their_step_partial(store):
    first, second = launch(store, 2, gapless=True)
    first.record(10, 0)
    train([second], [10], 70)
    train([first, second], [11, 12], 1)
    assert store.column("state") == {10: "partial", 11: "partial", 12: "complete"}


def test_next_seq_shows_a_loss_at_the_end(store):
    process = Process(store, gapless=True)
    train([process], range(3), 1)
    process.push(closed=True, next_seq=4)
    assert store.column("state") == {0: "complete", 1: "complete", 2: "partial"}


@pytest.mark.parametrize("ending", [{}, {"closed": True}, {"error": "ImportError: x"}])
def test_a_process_that_logs_nothing_changes_nothing_beside_a_live_job(store, ending):
    ranks = launch(store, 2)
    train(ranks, [0], 1)
    idle = Process(store, attempt=NOW)
    idle.push(**ending)
    run = described(store)
    assert (run.state, run.error, run.roles[0].world_size) == ("running", None, 2)
    train(ranks, [1], 1)
    store.wait(200)
    idle.push(**ending)
    assert (described(store).state, described(store).error) == ("silent", None)


def test_a_relaunch_that_raises_before_it_logs_is_reported(store):
    train([Process(store)], [0], 1)
    store.wait(200)
    Process(store).push(error="OSError: no checkpoint")
    assert described(store).error == "OSError: no checkpoint"


def test_a_failed_commit_leaves_no_progress_in_memory(store):
    first, second = launch(store, 2)
    train([first, second], [0], 1)
    body = json.dumps({"run": "r", "records": [first.record(1, 1)], **first.fields}).encode()
    with pytest.raises(OSError, match="full"), store.database.write() as tx:
        ingest(tx, [parse.parse_push(body)], store.now)
        raise OSError("The disk is full.")
    train([second], [1], 1)
    assert shown(store)[1] == ("open", 1, 1)


def test_a_push_that_holds_its_own_rollback_is_not_told_that_records_are_superseded(store):
    passes = [(step, 1) for step in range(6)] + [(step, 9) for step in range(2, 5)]
    records = [{"step": step, "last": True, "stats": {"a": value}} for step, value in passes]
    assert not store.push(*records, started=900).superseded
    assert store.column("mean") == {0: 1, 1: 1, 2: 9, 3: 9, 4: 9}


@pytest.mark.parametrize("sign_of_life", [None, "closes", "goes on", "has no heartbeats"])
def test_a_rank_that_goes_back_is_pooled_only_with_one_that_has_not_died(store, sign_of_life):
    first, second = ({"rank": r, "world_size": 2, "started": 990 + 15 * r} for r in range(2))
    if sign_of_life != "has no heartbeats":
        store.push(**first)
    for step in 5, 6:
        store.step(step, {"a": 1}, **first)
    store.wait(10)
    for step in 4, 5, 6:
        store.step(step, {"a": 3}, **second)
    if sign_of_life == "closes":
        store.push(closed=True, **first)
    elif sign_of_life == "goes on":
        store.step(7, {"a": 1}, **first)
    found = [(point["state"], point["mean"]) for point in store.points("a", first=5, last=6)]
    assert found == [("complete", 2) if sign_of_life else ("open", 3)] * 2


def test_a_record_lost_just_after_a_stray_step_makes_the_real_step_partial(store):
    for seq, step in enumerate([3, 4, 5, 90_000, 6, 7, 8, 9]):
        if seq != 4:
            record = {"seq": seq, "step": step, "last": True, "stats": {"a": 1}}
            store.push(record, started=900, gapless=True)
        if seq == 3:
            store.push({"step": 6, "stats": {"a": 1}}, started=900, gapless=True)
    partial = [step for step, state in store.column("state").items() if state != "complete"]
    assert partial == [6, 7]

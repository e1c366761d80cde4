import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import sqlalchemy as sa

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.errors import DiskFullError
from rlvitals_service.store import copying, deleting, salvage, schema, streams
from rlvitals_service.store.attachments import reading, saving
from rlvitals_service.store.series import Window
from tests.support.responses import response
from tests.support.store import Store

COUNT = {
    table: sa.select(sa.func.count()).select_from(table)
    for table in schema.metadata.tables.values()
}
on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def read(store, function, first=0, last=MAX_INTEGER, attempt=None, role="trainer", launch=None):
    with store.database.read() as tx:
        return function(tx, Window(streams.find(tx, "r", role).id, first, last, attempt, launch))


def ids(store, **window):
    return [each.id for each in read(store, reading.responses, **window)]


def used(store):
    with store.database.read() as tx:
        return saving.used(tx, "r")


def rows(store, table):
    with store.database.read() as tx:
        return tx.value(COUNT[table])


def train(store, steps, name, budget=10**9, alert_steps=(), **who):
    for step in steps:
        sample = [response(id=f"{name}{step}")]
        store.upload(step, sample, budget=budget, alert_steps=alert_steps, **who)
        store.step(step, {"a": 1}, **who)


def test_a_response_comes_back_as_it_was_sent_and_a_retry_adds_nothing(store):
    sent = response(3, tokens=np.array([7, 8, 9]), pieces=["<b>", "\0", "字"], prompt="p")
    sent.logp[1] = np.nan
    for fields in ({"id": "u1"}, {}):
        assert store.upload(1, [sent, sent], **fields).accepted == 2
        assert store.upload(1, [sent, sent], **fields).duplicates == 2
    assert store.upload(1, [sent, sent], id="u2").accepted == 2
    found = read(store, reading.responses)
    assert len(found) == 6
    np.testing.assert_array_equal(found[0].logp, sent.logp)
    assert (found[0].tokens.tolist(), found[0].pieces) == ([7, 8, 9], sent.pieces)


@pytest.mark.parametrize("first", [True, False])
def test_rollouts_change_no_statistic_whether_they_come_first_or_last(store, first):
    for rank in (0, 1):
        who = {"rank": rank, "world_size": 2, "started": 5}
        if first:
            store.upload(9, [response(id=str(rank))], **who)
        store.step(1, {"a": 1 + rank}, **who)
        if not first:
            store.upload(9, [response(id=str(rank))], **who)
    assert (store.column("mean"), store.log()) == ({1: 1.5}, [("closed", 1)])
    assert (ids(store), rows(store, schema.senders)) == (["0", "1"], 2)
    assert [each.labels for each in read(store, reading.responses)] == [{"rank": r} for r in "01"]
    with store.database.read() as tx:
        earlier, later = reading.arrivals(tx, 0, 10)
        assert reading.arrivals(tx, earlier.id, 10) == [later]
        assert (later.id, later.role, later.step) == (reading.head(tx), "trainer", 9)


@pytest.mark.parametrize(
    "relaunch",
    [{"started": 2, "attempt": 1}, {"started": 2}, {"started": 1, "rollbacks": 1}],
    ids=["attempt", "process", "rollback"],
)
def test_a_relaunch_hides_the_rollouts_of_the_steps_that_it_redoes(store, relaunch):
    train(store, range(6), "old", started=1)
    train(store, [3], "new", **relaunch)
    assert store.upload(4, [response(id="late")], started=1).superseded == 1
    assert ids(store) == ["new3", "old2", "old1", "old0"]
    assert read(store, reading.steps) == [0, 1, 2, 3]
    latest = read(store, lambda tx, window: reading.latest_window(tx, window.stream, 4))
    assert (latest.first, latest.last) == (3, 3)
    assert ids(store, first=5, attempt=0) == ["old5"]
    assert ids(store, first=3, last=3, attempt=0, launch=0) == ["old3"]


def test_a_smaller_relaunch_hides_the_ranks_that_it_no_longer_has(store):
    for rank in (0, 1):
        train(store, [0, 1], f"rank{rank}-", started=1, rank=rank, world_size=2)
    train(store, [1], "new", started=2)
    assert ids(store) == ["new1", "rank0-0", "rank1-0"]


def test_a_launch_that_died_before_any_statistic_is_superseded_too(store):
    store.upload(1, [response(id="old")], started=1)
    train(store, [0], "new", started=2)
    assert ids(store) == ["new0"]


def test_a_run_stays_within_its_budget_and_each_role_keeps_its_latest(store):
    budget = 150_000
    for step in range(80):
        for role, number in (("trainer", 10 * step), ("driver", step)):
            store.upload(number, [response()], role=role, budget=budget, alert_steps=[37, 370])
            assert used(store) <= budget
    assert {0, 370, 780, 790} <= set(read(store, reading.steps))
    assert {0, 37, 78, 79} <= set(read(store, reading.steps, role="driver"))
    roles = ("trainer", "driver")
    samples = [
        s
        for role in roles
        for s in read(store, lambda *a: list(reading.all_samples(*a)), role=role)
    ]
    assert sum(each.size for each in samples) == used(store) > 0.8 * budget
    assert rows(store, schema.responses) == len(samples)


@on_sqlite
def test_after_a_rollback_the_new_steps_are_the_latest_and_the_old_alert_stays(store):
    options = {"budget": 150_000, "alert_steps": [1020]}
    train(store, range(1000, 1030), "old", started=1, **options)
    train(store, range(60), "new", started=2, attempt=1, **options)
    assert set(range(52, 60)) <= set(read(store, reading.steps))
    assert {1020} <= set(read(store, reading.steps, attempt=0)) <= set(range(1015, 1026))


@on_sqlite
def test_an_upload_over_the_whole_budget_is_dropped_with_a_warning(store):
    store.upload(1, [response(id="small")], budget=20_000)
    reply = store.upload(2, [response(10_000)], budget=20_000)
    assert (reply.accepted, ids(store)) == (0, ["small"])
    assert "--rollout-budget-mb" in reply.warnings[0]


def test_deleting_removes_rollouts_and_a_late_upload_does_not_revive_the_run(store):
    train(store, range(3), "a", started=1)
    with store.database.write() as tx:
        deleting.delete(tx, "r")
    assert store.upload(3, [response()], started=1).accepted == 0
    while deleting.purge(store.database):
        pass
    assert [rows(store, t) for t in (schema.streams, schema.samples, schema.responses)] == [0] * 3
    train(store, [0], "b", started=2)
    store.upload(4, [response()], started=1)
    assert ids(store) == ["b0"]


def test_a_backup_holds_the_rollouts(store, tmp_path):
    store.upload(1, [response(id=str(n)) for n in range(70)])
    copy = Store(tmp_path / "copy")
    with closing(copy.database):
        copying.copy(store.database, copy.database)
        assert (ids(copy), used(copy)) == ([str(n) for n in range(70)], used(store))


@on_sqlite
def test_salvage_leaves_out_damaged_rollouts_and_keeps_their_steps(store, tmp_path):
    train(store, range(3), "a")
    with closing(sqlite3.connect(store.database.file)) as raw, raw:
        raw.execute(
            "UPDATE responses SET data = x'7801ff' WHERE sample = (SELECT min(id) FROM samples)"
        )
    copy = Store(tmp_path / "copy")
    with closing(copy.database):
        losses = salvage.salvage(store.database, copy.database)
        assert losses == ["some of the rollouts in the role 'trainer' of 'r'"]
        assert (ids(copy), list(copy.column("mean"))) == (["a2", "a1"], [0, 1, 2])
        assert used(copy) == pytest.approx(used(store) * 2 / 3, rel=0.01)


@on_sqlite
def test_the_last_of_the_disk_is_left_to_statistics(store, monkeypatch):
    usage = shutil.disk_usage(store.folder)._replace(free=100 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: usage)
    with pytest.raises(DiskFullError, match="kept for statistics"):
        store.upload(1, [response()])
    assert store.step(1, {"a": 1}).accepted == 1


@on_sqlite
def test_an_upload_that_finds_the_disk_full_does_not_stop_pushes(store):
    with closing(store.database._write_engine.raw_connection()) as connection:
        (pages,) = connection.execute("PRAGMA page_count").fetchone()
        connection.execute(f"PRAGMA max_page_count={pages + 5}")
    with pytest.raises(DiskFullError):
        store.upload(1, [response(32_000)])
    assert store.database.full is None
    assert store.step(1, {"a": 1}).accepted == 1

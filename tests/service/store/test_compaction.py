"""Compaction drops old steps' detail by rank, and nothing else."""

import json
import random
from itertools import chain

import pytest

from rlvitals_service.exporters import files
from rlvitals_service.store import compaction, streams
from rlvitals_service.store.series import Window

RANKS, STEPS, KEEP = 3, 100, 10


def _records(rank):
    rng = random.Random(rank)
    return [
        {
            "seq": s,
            "step": s,
            "last": True,
            "slice": {"env": rng.choice("ab")},
            "stats": {"a": rng.random()},
        }
        for s in range(STEPS)
    ]


def _who(rank, started=1):
    return {"rank": rank, "world_size": RANKS, "started": started}


@pytest.fixture
def before(store):
    for rank in range(RANKS):
        store.push(*_records(rank), **_who(rank))
    found = store.series("a"), store.series("a", by="env")
    while compaction.compact(store.database, KEEP):
        pass
    return found


def test_pooled_and_sliced_values_stay_and_repeats_are_still_known(store, before):
    assert store.push(*_records(1), **_who(1)).duplicates == STEPS
    assert (store.series("a"), store.series("a", by="env")) == before
    steps = {s["labels"].get("rank"): len(s["points"]) for s in store.series("a", by="rank")}
    assert steps == {None: STEPS - KEEP, "0": KEEP, "1": KEEP, "2": KEEP}


def test_a_late_record_amends_a_compacted_step(store, before):
    store.step(5, {"a": 100}, **_who(2))
    [point], old = store.points("a", first=5, last=5), before[0][0]["points"][5]
    assert (point["count"], point["sum"]) == (4, pytest.approx(old["sum"] + 100))
    assert store.totals().tallies["a"].count == RANKS * STEPS + 1


@pytest.mark.parametrize("relaunch", [{"attempt": 1}, {}])
def test_redoing_a_compacted_step_counts_nothing_twice(store, before, relaunch):
    for rank in (2, 0, 1):
        store.step(5, {"a": 100}, **_who(rank, started=2), **relaunch)
        assert store.column("count")[5] <= RANKS
    assert store.column("sum")[5] == 300


def test_an_export_of_compacted_steps_gives_the_same_series(store, before):
    with store.database.read() as tx:
        stream = streams.find(tx, "r", "trainer")
    lines = b"".join(chain(*files.pushes(store.database, stream, Window(stream.id)))).splitlines()
    store.commit(*(json.loads(line) | {"run": "copy"} for line in lines))
    for by in (None, "env", "rank"):
        assert store.series("a", run="copy", by=by) == store.series("a", by=by)


def test_a_step_that_closes_again_is_compacted_again(store, before):
    store.push(*({"step": step, "stats": {"a": 1}} for step in range(70)), **_who(1))
    while compaction.compact(store.database, KEEP):
        pass
    assert [series["labels"] for series in store.series("a", by="rank", last=80)] == [{}]


def test_a_step_whose_merged_record_stopped_counting_still_times_out(store, before):
    # The other ranks go on beside rank 0's new process, which resumes at step 4 and skips step 5.
    store.now = 2001.0
    for rank in (1, 2):
        store.step(STEPS + 1, {"a": 1}, **_who(rank))
    store.step(4, {"a": 1}, **_who(0, started=2000))
    store.wait(121)
    assert 5 not in store.column("count")
    assert "open" not in store.column("state").values()

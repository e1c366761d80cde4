"""A push in a wide run looks at no other rank, and the running totals agree with the rules."""

import random
from statistics import pvariance

import pytest

from rlvitals_service import launches
from rlvitals_service.store import log, records, sender_cache, streams
from rlvitals_service.store.headcount import Headcount
from tests.support.store import Store

RANKS = 24


def _end(rank, step, stats, started=1):
    who = {"run": "r", "rank": rank, "world_size": RANKS, "started": started}
    return who | {"records": [{"step": step, "last": True, "stats": stats}]}


@pytest.fixture
def scans(monkeypatch):
    """The name of each call that looks at all of an attempt's senders, or of a step's records."""
    calls = []

    def spy(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    spy(launches.Lineup, "__init__")
    spy(launches, "place")
    spy(streams, "senders")
    spy(records, "of_step")
    return calls


def test_a_push_scans_nothing_at_the_first_step_or_after_a_relaunch(store, scans):
    def end_step(step, started):
        store.commit(_end(0, step, {"a": started}, started))
        scans.clear()
        for rank in range(1, RANKS - 1):
            store.commit(_end(rank, step, {"a": started}, started))
        assert scans == []
        assert store.column("state")[step] == "open"
        store.commit(_end(RANKS - 1, step, {"a": started}, started))

    end_step(1, started=1)
    end_step(2, started=1)
    store.now = 2001.0
    store.commit(*(_end(rank, 2, {"a": 2000}, started=2000) for rank in range(RANKS)))
    end_step(3, started=2000)
    assert store.column("sum") == {1: RANKS, 2: 2000 * RANKS, 3: 2000 * RANKS}
    assert set(store.column("state").values()) == {"complete"}


def test_late_ranks_are_added_to_a_partial_step_and_share_one_entry(store, scans):
    store.commit(*(_end(rank, 1, {"a": rank}) for rank in range(17)))
    store.wait(121)
    scans.clear()
    for rank in range(17, RANKS - 1):
        store.commit(_end(rank, 1, {"a": rank}))
        [point] = store.points("a")
        assert (point["state"], point["mean"], point["max"]) == ("partial", rank / 2, rank)
        assert point["variance"] == pytest.approx(pvariance(range(rank + 1)))
    assert scans == []
    assert store.log() == [("closed", 1), ("amended", 1)]

    store.commit(_end(RANKS - 1, 1, {"a": RANKS - 1}))
    for rank in range(RANKS):
        store.commit(_end(rank, 1, {"reward": 2}))
    with store.database.read() as tx:
        logged = [(each.state.name, each.summaries()) for each in log.read(tx, 0, 100)]
    # A follower that is behind still sees the step as it closed, and as it became complete.
    assert [(state, {name: s.sum for name, s in stats.items()}) for state, stats in logged] == [
        ("PARTIAL", {"a": sum(range(17))}),
        ("COMPLETE", {"a": sum(range(RANKS))}),
        ("COMPLETE", {"a": sum(range(RANKS)), "reward": 2 * RANKS}),
    ]
    tallies = store.totals().tallies
    assert (tallies["a"].positive, tallies["reward"].count) == (sum(range(RANKS)), RANKS)


def test_a_follower_that_is_behind_sees_each_late_record_of_a_narrow_run_in_its_place(store):
    store.step(1, {"a": 1})
    store.step(1, {"b": 1}, last=False)
    store.step(2, {"a": 1})
    store.step(1, {"c": 1}, last=False)
    assert store.log() == [("closed", 1), ("amended", 1), ("closed", 2), ("amended", 1)]


def test_rules_that_are_far_behind_still_alert_on_a_late_record(store, watched):
    def healthy(_rank):
        return {"k3": 0.001}

    watched.steps(40, healthy, ranks=17)
    store.step(39, {"k3": 50.0}, last=False, rank=3, world_size=17)
    watched.steps(300, healthy, ranks=17)
    store.now += 300
    store.step(39, {"reward": 1}, last=False, rank=4, world_size=17)
    assert [(alert.rule, alert.step) for alert in watched.alerts()] == [("k3", 39)]


def test_a_late_record_of_a_superseded_process_is_not_added(store):
    store.commit(*(_end(rank, 1, {"a": 1}) for rank in range(RANKS)))
    store.now = 2001.0
    store.commit(*(_end(rank, 1, {"a": 5}, started=2000) for rank in range(RANKS)))
    replies = store.commit(_end(3, 1, {"b": 100}), _end(4, 1, {"b": 7}, started=2000))
    assert [reply.superseded for reply in replies] == [1, 0]
    assert (store.column("sum"), store.column("sum", "b")) == ({1: 5 * RANKS}, {1: 7})


def _random_pushes(rng, store):
    """Launches that overlap, with ranks that skip, go back, leap, lose records and close."""
    processes = []
    for turn in range(50):
        store.now += 1
        if not turn or rng.random() < 0.06:
            size = rng.randint(2, 3)
            step = max(0, max((each["step"] for each in processes), default=0) - rng.randint(0, 2))
            del processes[: -rng.randint(1, 3)]
            for rank in range(rng.choice([size, size, 1])):
                who = {"rank": rank, "world_size": size, "started": store.now - rng.random()}
                processes.append({"who": who | {"gapless": True}, "step": step, "seq": 0})
        process = rng.choice(processes)
        step = max(0, process["step"] + rng.choices([0, -2, 1, 500], [30, 2, 2, 1])[0])
        record = {"seq": process["seq"], "step": step, "last": rng.random() < 0.8, "stats": {}}
        if sent := [record] * (rng.random() < 0.85):
            process["seq"] += rng.choices([1, 2], [20, 1])[0]
            process["step"] += record["last"]
        yield process["who"] | {"records": sent, "closed": rng.random() < 0.02}


def test_running_totals_agree_with_looking_at_every_sender(tmp_path):
    store = Store(tmp_path)
    for seed in range(8):
        rng, reporters = random.Random(seed), {}
        for push in _random_pushes(rng, store):
            store.commit(push | {"run": str(seed)})
            with store.database.read() as tx:
                stream = streams.find(tx, str(seed), "trainer")
                senders = streams.senders(tx, stream.id, 0)
            kept = sender_cache._by_version[stream.contents.senders_version].headcounts[0]
            lineup = launches.Lineup(senders)
            [pusher] = [sender for sender in senders if sender.started == push["started"]]
            for step in (record["step"] for record in push["records"]):
                reporters[step] = reporters.get(step, 0) | 1 << pusher.number
            for headcount in (kept, Headcount(senders)):
                for step, bits in reporters.items():
                    counted = lineup.counted(step, bits)
                    found = headcount.counted(step, bits)
                    assert found == sum(1 << sender.number for sender in counted)
                    assert headcount.progress(step, found) == lineup.progress(step, counted)
                    assert headcount.stands(step, bits) == lineup.stands(step, bits)
                    assert headcount.is_stray(step, found) == any(s.is_stray(step) for s in counted)
    store.database.close()

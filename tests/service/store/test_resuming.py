"""Attempts, restarts and repeats, in any order."""

import itertools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlvitals_service.numbering import add_seq, has_seq
from rlvitals_service.store import blocks
from tests.support import model


@pytest.mark.parametrize("order", [1, -1])
def test_a_later_attempt_supersedes_from_where_it_resumed(store, order):
    for attempt, steps, value in [(100, (1, 2, 3), 1), (200, (2,), 5)][::order]:
        replies = [store.step(step, {"a": value}, attempt=attempt) for step in steps]
    assert (store.column("mean"), store.column("count")) == ({1: 1, 2: 5}, {1: 1, 2: 1})
    assert store.column("mean", attempt=100) == {1: 1, 2: 1, 3: 1}
    assert [reply.superseded for reply in replies] == ([0] if order == 1 else [0, 1, 1])
    assert store.totals().tallies["a"].positive == 8
    assert store.totals().latest["a"] == (2, 5)


def test_logging_at_step_zero_before_resuming_hides_no_history(store):
    history = [{"step": step, "last": True, "stats": {"a": 1}} for step in range(101)]
    for rank in range(8):
        store.push(*history, rank=rank, world_size=8, attempt=1)
    for rank in range(4):
        resumed = {"rank": rank, "world_size": 4, "attempt": 2}
        assert not store.step(0, {"lr": 0.1}, last=False, **resumed).superseded
        assert not store.step(90, {"a": 2}, last=False, **resumed).superseded
        store.step(90, {}, **resumed)
    assert store.column("count") == dict.fromkeys(range(90), 8) | {90: 4}
    assert set(store.column("state").values()) == {"complete"}
    assert store.log()[101:] == [("rollback", 90), ("uncounted", 0), ("closed", 90)]


def test_an_evaluation_supersedes_only_its_own_steps(store):
    for attempt, step, value in [(1, 300, 3), (2, 100, 1), (3, 200, 2), (4, 100, 9)]:
        store.step(step, {"a": value}, role="eval", attempt=attempt)
    assert store.column("mean", role="eval") == {100: 9, 200: 2, 300: 3}
    assert store.log(role="eval")[3:] == [("replaced", 100), ("closed", 100)]


def test_without_an_attempt_a_rank_s_latest_process_counts(store):
    for rank in (0, 1):
        store.step(1, {"a": 1}, rank=rank, world_size=2, started=10 + rank)
    store.step(1, {"a": 5}, last=False, rank=0, world_size=2, started=20)
    assert store.column("state") == {1: "open"}
    store.step(1, {}, rank=0, world_size=2, started=20)
    store.step(1, {"a": 7}, rank=1, world_size=2, started=21)
    assert (store.column("mean"), store.column("count")) == ({1: 6}, {1: 2})
    assert store.log() == [("closed", 1), ("rollback", 1), ("closed", 1)]
    assert store.step(1, {"a": 1}, rank=1, world_size=2, started=11).superseded == 1


@st.composite
def launches(draw):
    records = []
    attempts = draw(st.lists(st.integers(0, 3), min_size=1, unique=True))
    for launch, attempt in enumerate(attempts):
        world_size = draw(st.integers(1, 3))
        for rank in range(world_size):
            logged = draw(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=6))
            who = (attempt, rank, world_size, 10.0 * launch + rank + 1)
            for seq, (step, last) in enumerate(logged):
                records.append(model.Sent(*who, seq, step, last, draw(st.integers(-9, 99))))
    return records


_runs = itertools.count()


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(launches().filter(bool), st.sampled_from(["trainer", "eval"]), st.randoms())
def test_any_order_and_repetition_matches_the_model(store, monkeypatch, records, role, random):
    monkeypatch.setattr(blocks, "STEPS_PER_BLOCK", 2)
    run = f"run-{next(_runs)}"
    queue = records + random.choices(records, k=len(records) // 2)
    random.shuffle(queue)
    arrived, accepted = set(), 0
    while queue:
        size = random.randint(1, 5)
        batch, queue = queue[:size], queue[size:]
        replies = store.commit(*(model.to_push(run, sent, role) for sent in batch))
        accepted += sum(reply.accepted for reply in replies)
        arrived.update(batch)
        if random.random() < 0.02:
            store.reopen()
        store.wait(random.choice([0, 0, 0, 200]))
        store.pack()
        points = store.points("a", run=run, role=role)
        assert model.observed(points) == model.expected(arrived, role)
    assert accepted == len(records)

    store.wait(200)
    assert store.totals(run, role).tallies["a"].count == len(records)
    by_rank = store.series("a", run=run, role=role, by="rank")
    assert sum(p["sum"] for s in by_rank for p in s["points"]) == sum(p["sum"] for p in points)


@given(st.lists(st.integers(0, 20), unique=True))
def test_seq_ranges_behave_as_a_set(numbers):
    seen = []
    for number in numbers:
        add_seq(seen, number)
    assert {n for n in range(22) if has_seq(seen, n)} == set(numbers)
    assert len(seen) == 2 * sum(n - 1 not in numbers for n in numbers)


def test_a_rerun_that_never_marks_last_is_told_that_it_did_not_count(store):
    for attempt in (1, 2):
        store.push(*({"step": step, "stats": {"a": attempt}} for step in range(3)), attempt=attempt)
        reply = store.push(closed=True, attempt=attempt)
    assert (store.column("mean"), reply.superseded) == ({0: 1, 1: 1, 2: 1}, 3)

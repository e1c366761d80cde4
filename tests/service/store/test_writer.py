"""The queue of pushes that wait for their commit."""

import asyncio
import json

from rlvitals import configs, wire
from rlvitals_service.errors import UnavailableError
from rlvitals_service.intake import parse
from rlvitals_service.store import writer


def _body(rank, **fields):
    record = {"step": 1, "last": True, "stats": {"a": rank}}
    return json.dumps({"run": "r", "rank": rank, "world_size": 6, "records": [record]} | fields)


def _store_together(queue, bodies):
    async def every():
        waiting = (queue.store(body.encode()) for body in bodies)
        return await asyncio.gather(*waiting, return_exceptions=True)

    return asyncio.run(every())


def test_a_faulty_push_costs_the_others_of_its_commit_nothing(store):
    queue = writer.Writer(store.database)
    first, faulty, second = _store_together(queue, [_body(1), _body(6), _body(2)])
    assert isinstance(faulty, wire.PushError) and faulty.field == "rank"
    assert [(push.rank, reply.accepted) for push, reply in (first, second)] == [(1, 1), (2, 1)]
    assert (queue.commits, queue.waiting_bytes, store.column("sum")) == (1, 0, {1: 3})
    # Fewer than last time wait only for a moment.
    _store_together(queue, [_body(4)])
    assert store.column("sum") == {1: 7}


def test_a_push_that_finds_the_queue_full_is_refused_without_being_parsed(store, monkeypatch):
    parsed, real = [], parse.parse_push
    monkeypatch.setattr(parse, "parse_push", lambda body: parsed.append(body) or real(body))
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 2 * len(_body(0)))
    monkeypatch.setattr(writer, "_BATCH_PUSHES", 2)
    queue = writer.Writer(store.database)
    outcomes = _store_together(queue, map(_body, range(6)))
    assert [isinstance(each, UnavailableError) for each in outcomes] == 3 * [False] + 3 * [True]
    assert (len(parsed), queue.commits, store.column("sum")) == (3, 2, {1: 0 + 1 + 2})


def test_a_commit_parses_few_large_bodies_however_small_they_are_stored(store, monkeypatch):
    slices = {f"environment-{number}": {"sum": 1, "count": 1} for number in range(500)}
    record = {"step": 1, "stats": {"a": {"sum": 500, "count": 500, "by": {"env": slices}}}}
    bodies = [_body(rank, records=[record]) for rank in range(6)]
    monkeypatch.setattr(writer, "_BATCH_BYTES", 2 * len(bodies[0]))
    queue = writer.Writer(store.database)
    _store_together(queue, bodies)
    assert (queue.commits, store.column("sum")) == (3, {1: 3000})


def test_a_config_that_every_rank_sends_is_flattened_once(monkeypatch, tmp_path):
    calls, real = [], configs.flatten
    monkeypatch.setattr(configs, "flatten", lambda *given: calls.append(given) or real(*given))
    sent = [{"optim": {"lr": lr}, "out": tmp_path.name} for lr in (1, 1, 1, True)]
    checked = [parse.parse_push(_body(0, config=config).encode()) for config in sent]
    assert [repr(each.config.config["optim.lr"]) for each in checked] == ["1", "1", "1", "True"]
    assert len(calls) == 2

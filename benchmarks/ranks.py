"""Measure how the sidecar's work grows with a run's ranks. Linux only.

python -m benchmarks.ranks [--ranks 10000] [PART ...]
"""

import argparse
import asyncio
import json
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from unittest import mock

import uvloop

from benchmarks.load import CONFIG, METRICS, Connection, request, values
from benchmarks.scale import cpu_seconds, megabytes
from benchmarks.servers import COUNT, Rlvitals, watched_sidecar
from rlvitals_service.alerts.replies import alerts_of_senders
from rlvitals_service.intake import parse
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.ingest import ingest
from tests.support.needs import eventually
from tests.support.postgres import Postgres
from tests.support.store import Store

FEW_RANKS = 100
TIMED_PUSHES = 40
HEALTHY_STEPS = 20
MOST_CONNECTIONS = 10_000


class Launch:
    """Makes the pushes of one launch, with the fields that a reporter sends."""

    def __init__(self, run, ranks, started):
        self.run, self.ranks, self.started = run, ranks, started
        self.next_seq = [0] * ranks

    def push(self, rank, stats_by_step):
        first, self.next_seq[rank] = self.next_seq[rank], self.next_seq[rank] + len(stats_by_step)
        fields = {"run": self.run, "rank": rank, "world_size": self.ranks, "want_alerts": True}
        fields |= {"started": self.started + rank / 1e6, "default_attempt": True, "gapless": True}
        if rank in (0, self.ranks - 1) and stats_by_step and not first:
            fields["config"] = CONFIG
        fields["records"] = [
            {"seq": seq, "step": step, "last": True, "stats": stats}
            for seq, (step, stats) in enumerate(stats_by_step.items(), first)
        ]
        return json.dumps(fields).encode()

    def end(self, rank, step, is_faulty=False):
        stats = {name: {"sum": value, "count": COUNT} for name, value in values().items()}
        return self.push(rank, {step: stats | _mask_rate(rank, step, is_faulty)})


def _mask_rate(rank, step, is_faulty=False):
    rejected = COUNT if is_faulty else 40 + (rank + step) % 9
    return {"rejection_fraction": {"sum": rejected, "count": COUNT}}


async def _send_all(links, bodies):
    """Each link sends its share in turn, and tries again when it is refused, as a reporter does."""

    async def send(link, own):
        for body in own:
            while not await link.send(request("/v1/push", body)):
                await asyncio.sleep(0.5)

    await asyncio.gather(*(send(link, bodies[i :: len(links)]) for i, link in enumerate(links)))


async def _train(sidecar, ranks):
    """After some healthy steps, one rank in eight masks everything."""
    launch = Launch("wide", ranks, time.time() - 60)
    links = [await Connection.open(sidecar.port) for _ in range(min(ranks, MOST_CONNECTIONS))]
    every = range(ranks)
    await _send_all(links, [launch.push(rank, {}) for rank in every])
    history = ({step: _mask_rate(rank, step) for step in range(HEALTHY_STEPS)} for rank in every)
    await _send_all(links, list(map(launch.push, every, history)))
    assert not sidecar.alerts()
    await asyncio.sleep(Rlvitals.settling_seconds)

    bodies, spans = [launch.end(rank, HEALTHY_STEPS) for rank in every], []
    for link, body in zip(links[: 2 * TIMED_PUSHES], bodies, strict=False):
        began = time.perf_counter()
        await _send_all([link], [body])
        spans.append(time.perf_counter() - began)
        await asyncio.sleep(0.03)  # So that no one burst of background work meets them all.
    await _send_all(links, bodies[len(spans) :])
    assert not sidecar.alerts()

    step = HEALTHY_STEPS + 1
    bodies = [launch.end(rank, step, is_faulty=rank % 8 == 0) for rank in every]
    began, cpu_before = time.perf_counter(), cpu_seconds(sidecar)
    await _send_all(links, bodies)
    [point] = sidecar.points("wide", METRICS[0], **{"from": step})
    [alert] = eventually(lambda: sidecar.get("/v1/alerts")["alerts"])
    seconds, cpu = time.perf_counter() - began, cpu_seconds(sidecar) - cpu_before
    assert (point["state"], point["count"], alert["step"]) == ("complete", ranks * COUNT, step)
    assert {int(each["rank"]) for each in alert["suspects"]} == set(every[::8])
    return median(spans), seconds, cpu


def served(ranks):
    """Through HTTP, with a connection for each rank."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for size in (FEW_RANKS, ranks // 10, ranks):
        with tempfile.TemporaryDirectory() as folder, watched_sidecar(Path(folder)) as sidecar:
            push, seconds, cpu = uvloop.run(_train(sidecar, size))
            yield size, "One push", f"{1000 * push:.2f} ms"
            yield size, "A step: closed, alerted on and visible", f"{seconds:.2f} s"
            yield size, "The sidecar's CPU time for that", f"{cpu:.2f} s"
            yield size, "Peak memory", f"{megabytes(sidecar, 'VmHWM'):.0f} MB"


def _commit(store, bodies):
    batch = [parse.parse_push(body) for body in bodies]
    with store.database.write() as tx:
        ingest(tx, batch, store.now, alerts_of_senders)


def _commit_all(store, bodies):
    for offset in range(0, len(bodies), 1000):
        _commit(store, bodies[offset : offset + 1000])


def _one_at_a_time(store, bodies):
    """The median CPU time and number of statements of a commit that holds one push."""
    spans, statements = [], []
    for body in bodies:
        with (
            mock.patch.object(Transaction, "_execute", _counted(Transaction._execute)) as single,
            mock.patch.object(Transaction, "run_many", _counted(Transaction.run_many)) as many,
        ):
            began = time.process_time()
            _commit(store, [body])
            spans.append(time.process_time() - began)
        statements.append(single.calls + many.calls)
    return f"{1000 * median(spans):.2f} ms, {median(statements):.0f} statements"


def _counted(method):
    def counting(tx, statement, parameters):
        counting.calls += bool(parameters)  # No statement runs for an empty list of rows.
        return method(tx, statement, parameters)

    counting.calls = 0
    return counting


def _commits(store, ranks):
    """Most ranks push together, and then some more one at a time."""
    every = range(ranks)

    def finish(bodies):
        _commit_all(store, bodies[: -TIMED_PUSHES - 1])
        measured = _one_at_a_time(store, bodies[-TIMED_PUSHES - 1 : -1])
        _commit(store, bodies[-1:])
        store.now += 10
        return measured

    launch = Launch("r", ranks, store.now - 60)
    yield "A rank's first heartbeat", finish([launch.push(rank, {}) for rank in every])
    yield "The first step", finish([launch.end(rank, 0) for rank in every])
    yield "A later step", finish([launch.end(rank, 1) for rank in every])

    bodies = [launch.end(rank, 2) for rank in every]
    _commit_all(store, bodies[: -TIMED_PUSHES - 1])
    store.wait(121)
    yield "A late rank of a partial step", _one_at_a_time(store, bodies[-TIMED_PUSHES - 1 : -1])
    yield "Copies of that step in the log", sum(step == 2 for _, step in store.log())
    _commit(store, bodies[-1:])

    store.now += 100
    launch = Launch("r", ranks, store.now - 60)
    yield "The first step of a relaunch", finish([launch.end(rank, 2) for rank in every])
    yield "A later step of it", finish([launch.end(rank, 3) for rank in every])
    assert store.column("count", METRICS[0]) == dict.fromkeys(range(4), ranks * COUNT)


def _stored(ranks, new_url):
    for size in (FEW_RANKS, ranks):
        with tempfile.TemporaryDirectory() as folder:
            store = Store(Path(folder), new_url())
            yield from ((size, *each) for each in _commits(store, size))
            store.database.close()


def sqlite(ranks):
    """The store alone, with one push in each commit."""
    yield from _stored(ranks, lambda: None)


def postgres(ranks):
    server = Postgres().start()
    try:
        yield from _stored(ranks, server.new_database)
    finally:
        server.remove()


PARTS = {part.__name__: part for part in (served, sqlite, postgres)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--ranks", type=int, default=10_000, help="from 2,000 to 65,536")
    args = parser.parse_args()
    for part in args.parts or PARTS:
        rows = defaultdict(dict)
        for size, work, measured in PARTS[part](args.ranks):
            rows[work][f"{size:,} ranks"] = str(measured)
        sizes = next(iter(rows.values()))
        print(f"\n| {part} | {' | '.join(sizes)} |\n|---|{'---|' * len(sizes)}")
        for work, by_size in rows.items():
            print(f"| {work} | {' | '.join(by_size.values())} |", flush=True)


if __name__ == "__main__":
    main()

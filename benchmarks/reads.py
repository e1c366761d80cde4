"""The sidecar's reads: their time, their memory, and what they cost a push.

python -m benchmarks.reads [PART ...] [--postgres] [--scale 10] [--readers 1 4]
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import urllib3

from benchmarks.scale import cpu_seconds, megabytes
from rlvitals_service.store import log
from tests.support.needs import eventually
from tests.support.postgres import Postgres
from tests.support.sidecar import Sidecar
from tests.support.store import Store

_rng = random.Random(0)
_http = urllib3.PoolManager(retries=False, timeout=1800, maxsize=32)


def summary():
    """Random numbers in every field, which no compression can shorten."""
    x = 1 + _rng.random()
    return {"count": 4096, "sum": x, "m2": _rng.random(), "min": x / 9999, "max": x / 3}


def metrics(count):
    return {f"group_{n % 7}/metric_{n}": summary() for n in range(count)}


def push(run, steps, rank=0, world_size=1, **fields):
    records = [{"seq": step, "step": step, "last": True, **fields} for step in steps]
    return {"run": run, "rank": rank, "world_size": world_size, "started": 1, "records": records}


def in_batches(count, size):
    return [range(first, min(count, first + size)) for first in range(0, count, size)]


def fill_ranks(store, run, ranks, steps, others):
    stats = [metrics(others) | {"k3": summary()} for _ in range(ranks)]
    for batch in in_batches(steps, max(1, 10_000 // ranks // (others + 1))):
        store.commit(*(push(run, batch, rank, ranks, stats=stats[rank]) for rank in range(ranks)))


class Bench:
    """A database, filled without HTTP, and a fresh sidecar on it for each figure of memory."""

    def __init__(self, folder, url, scale, readers):
        self.folder, self.url, self.scale, self.readers = folder, url, scale, readers

    @contextmanager
    def filling(self):
        """The alert rules skip what is stored here, so that no backlog runs beside the reads."""
        store = Store(self.folder / "data", self.url)
        store.now = time.time()
        yield store
        store.pack()
        with store.database.write() as tx:
            log.Follower("alerts").advance(tx, log.head(tx))
        store.database.close()

    @contextmanager
    def serving(self):
        database = ["--database-url", self.url] if self.url else []
        sidecar = Sidecar(self.folder, "--keep-rank-steps", 10**9, *database).start()
        try:
            yield sidecar
        finally:
            sidecar.stop()

    def memory(self, work, path):
        for readers in self.readers:
            with self.serving() as sidecar, ThreadPoolExecutor(readers) as pool:
                time.sleep(0.5)  # Only a sidecar that has taken the lease shows runs to a scrape.
                began = time.perf_counter()
                size, *_ = pool.map(download, [sidecar] * readers, [path] * readers)
                seconds, peak = time.perf_counter() - began, megabytes(sidecar, "VmHWM")
            figures = f"{peak:.0f} MB, {seconds:.1f} s, for {size / 1e6:.1f} MB of reply"
            yield f"{work}, {readers} at once", figures


def download(sidecar, path):
    """The size of the reply."""
    reply = _http.request("GET", sidecar.url + path, preload_content=False)
    assert reply.status == 200, reply.data
    return sum(map(len, reply.stream(2**20)))


def seconds_of(work, *args):
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def busy_share(sidecar, seconds):
    before = cpu_seconds(sidecar)
    time.sleep(seconds)
    return (cpu_seconds(sidecar) - before) / seconds


def by_rank(bench):
    ranks, steps = 32, 100 * bench.scale
    with bench.filling() as store:
        fill_ranks(store, "alone", ranks, steps, others=0)
        fill_ranks(store, "beside", ranks, steps, others=300)
    path = "/v1/series?metric=k3&by=rank&points=500&run="
    with bench.serving() as sidecar:
        pairs = [
            [seconds_of(download, sidecar, path + run) for run in ("alone", "beside")]
            for _ in range(15)
        ]
    alone, beside = (1000 * median(each) for each in zip(*pairs, strict=True))
    ratio = median(slow / fast for fast, slow in pairs)
    yield (
        f"One metric of {ranks} ranks and {steps:,} steps, alone and beside 300 others",
        f"{alone:.0f} and {beside:.0f} ms: {ratio:.1f}×",
    )


def pushes(bench):
    """One rank pushes a step every 50 ms for as long as the reads take."""
    with bench.filling() as store:
        fill_ranks(store, "wide", 64, 100 * bench.scale, others=100)
    by_ranks = "/v1/series?run=wide&metric=k3&by=rank"
    exports = ["/v1/export?run=wide&format=jsonl&to=9", "/v1/export?run=wide"]
    cases = {"16 reads by rank": [by_ranks] * 16, "24 heavy reads": [by_ranks, *exports] * 8}
    with bench.serving() as sidecar, ThreadPoolExecutor(24) as pool:
        steps, stats = iter(range(10**9)), metrics(20)

        def timed_push():
            time.sleep(0.05)
            return 1000 * seconds_of(sidecar.step, "live", next(steps), stats)

        yield "A push alone", f"median {median(timed_push() for _ in range(21)):.0f} ms"
        for name, paths in cases.items():
            reads, waits = [pool.submit(download, sidecar, path) for path in paths], []
            while not all(each.done() for each in reads):
                waits.append(timed_push())
            assert all(each.result() for each in reads)
            figures = f"median {median(waits):.0f} ms, longest of {len(waits)} {max(waits):.0f} ms"
            yield f"A push beside {name}", figures
        yield "Memory beside those reads", f"{megabytes(sidecar, 'VmHWM'):.0f} MB"


def export(bench):
    """A step has 40 metrics, each split into 1,000 slices by each of three labels."""

    def sliced():
        parts = {str(value): summary() for value in range(1000)}
        whole = {"count": 4096 * 1000, "sum": sum(part["sum"] for part in parts.values())}
        return whole | {"by": dict.fromkeys(("task", "env", "version"), parts)}

    steps = 20 * bench.scale
    # One push may not hold them all.
    parts = [{f"m{n}": sliced() for n in range(first, first + 20)} for first in (0, 20)]
    with bench.filling() as store:
        for step in range(steps):
            for rank, stats in enumerate(parts):
                store.commit(push("heavy", [step], rank, 2, stats=stats))
    work = f"of {steps} steps of 120,000 sliced values"
    yield from bench.memory(f"JSON Lines {work}", "/v1/export?run=heavy&format=jsonl")
    yield from bench.memory(f"CSV {work}", "/v1/export?run=heavy")


def scrape(bench):
    runs, stats = 400 * bench.scale, metrics(300)
    with bench.filling() as store:
        for batch in in_batches(runs, 50):
            store.commit(*(push(f"run-{n}", [0], stats=stats) | {"closed": True} for n in batch))
    yield from bench.memory(f"A scrape of {runs:,} runs of 300 metrics", "/metrics")


def whatif(bench):
    """A step has 300 metrics, 20 of them in 100 slices, and a histogram of 200 bins."""
    parts = {str(value): summary() for value in range(100)}
    whole = {"count": 409_600, "sum": sum(part["sum"] for part in parts.values())}
    stats = metrics(280) | {f"m{n}": whole | {"by": {"task": parts}} for n in range(20)}
    counts = [_rng.randrange(1000) for _ in range(200)]
    histograms = {"seq_mean_k3": {"bins": [*range(-200, 0)], "tokens": counts, "sequences": counts}}
    steps = 1500 * bench.scale
    with bench.filling() as store:
        for batch in in_batches(steps, 20):
            store.commit(push("long", batch, stats=stats, histograms=histograms))
    yield from bench.memory(f"What-if over {steps:,} steps", "/v1/whatif?run=long&threshold=0.01")


def series(bench):
    """Every point is asked for."""
    steps = 200 * bench.scale
    with bench.filling() as store:
        fill_ranks(store, "wide", 1024, steps, others=0)
        fill_ranks(store, "long", 1, 500 * steps, others=0)
    path = "/v1/series?metric=k3&run="
    yield from bench.memory(f"1,024 ranks over {steps:,} steps", path + "wide&by=rank")
    yield from bench.memory(f"A series of {500 * steps:,} steps", path + "long")


def finished_runs(bench):
    runs, stats = 5000 * bench.scale, metrics(20)
    with bench.filling() as store:
        for batch in in_batches(runs, 100):
            store.now = time.time() - 86_400 * (1 - batch[-1] / runs)
            store.commit(*(push(f"run-{n}", [0], stats=stats) | {"closed": True} for n in batch))
    page = "/v1/runs?sort=health&limit=50&brief=true"
    with bench.serving() as sidecar:
        size = download(sidecar, page)
        # After a start, the liveness rules look at every recent run once.
        eventually(lambda: busy_share(sidecar, 5) < 0.1, timeout=60 * bench.scale)
        idle = busy_share(sidecar, 30)
        took = 1000 * median(seconds_of(download, sidecar, page) for _ in range(9))
        yield f"Idle, with {runs:,} runs that finished within a day", f"{idle:.1%} of a core"
        yield "A page of 50 of them", f"{took:.0f} ms, for {size / 1000:.0f} kB"
    yield from bench.memory("All of them", "/v1/runs")


PARTS = {
    part.__name__: part for part in (by_rank, pushes, export, scrape, whatif, series, finished_runs)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--postgres", action="store_true", help="in place of SQLite")
    parser.add_argument("--scale", type=int, default=1, help="times the usual size")
    parser.add_argument("--readers", type=int, nargs="+", default=[1, 4], help="reads at once")
    args = parser.parse_args()
    with ExitStack() as stack:
        if postgres := args.postgres and Postgres().start():
            stack.callback(postgres.remove)
        print("| Work | Measured |\n|---|---|")
        for part in args.parts or PARTS:
            with tempfile.TemporaryDirectory() as folder:
                url = postgres.new_database() if postgres else None
                bench = Bench(Path(folder), url, args.scale, args.readers)
                for work, measured in PARTS[part](bench):
                    print(f"| {work} | {measured} |", flush=True)


if __name__ == "__main__":
    main()

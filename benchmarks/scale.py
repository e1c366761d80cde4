"""The sidecar alone: a long history, many runs, memory and disk."""

import os
import re
import time
from pathlib import Path
from statistics import median

from benchmarks.load import METRICS, flood, values
from benchmarks.servers import COUNT, push, watched_sidecar
from rlvitals_service.store import compaction
from tests.support.needs import eventually
from tests.support.prometheus import samples
from tests.support.store import Store

RANKS = 1024


def milliseconds(work, times=21):
    spans = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        spans.append(time.perf_counter() - began)
    return 1000 * median(spans)


def cpu_seconds(sidecar):
    fields = Path(f"/proc/{sidecar.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(sidecar, field):
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1000


def long_history(folder):
    def is_caught_up():
        return samples(sidecar.get("/metrics"))["rlvitals_sidecar_alert_lag_seconds"] == 0

    with watched_sidecar(folder) as sidecar:
        for first, last in ((0, 10_000), (10_000, 100_000)):
            batches = [push("long", range(at, at + 100)) for at in range(first, last, 100)]
            assert flood(sidecar.port, [batches], 600)[0] == len(batches)
            eventually(lambda: time.sleep(1) or is_caught_up(), timeout=600)
            size = f"{last:,} steps"
            yield f"{size}: memory", f"{megabytes(sidecar, 'VmRSS'):.0f} MB"
            query = {"run": "long", "metric": METRICS[0], "points": 1000}
            read = milliseconds(lambda: sidecar.request("GET", "/v1/series", fields=query))  # noqa: B023
            yield f"{size}: a series at 1,000 points", f"{read:.0f} ms"
            one = milliseconds(lambda: sidecar.step("long", last - 1, {"a": 1}), 101)  # noqa: B023
            yield f"{size}: one push", f"{one:.1f} ms"
            yield f"{size}: a scrape", f"{milliseconds(lambda: sidecar.get('/metrics')):.1f} ms"
            sidecar.stop()
            yield f"{size}: start-up", f"{milliseconds(sidecar.start, 1) / 1000:.1f} s"


def many_runs(folder):
    with watched_sidecar(folder) as sidecar:
        flood(sidecar.port, [[push(f"r{run}", range(50)) for run in range(100)]], 60)
        time.sleep(20)  # For W&B to open its hundred runs.
        yield "A scrape of 100 live runs", f"{milliseconds(lambda: sidecar.get('/metrics')):.0f} ms"
        yield "100 live runs: peak memory", f"{megabytes(sidecar, 'VmHWM'):.0f} MB"


def disk(folder):
    """Records with every field of a summary, as the tensor calls make them."""
    store = Store(folder)

    def used():
        with store.database.engine.connect() as connection:
            pages, free, size = (
                connection.exec_driver_sql(f"PRAGMA {name}").scalar()
                for name in ("page_count", "freelist_count", "page_size")
            )
        return (pages - free) * size

    def summary(x):
        return {"sum": x, "count": COUNT, "m2": x / 7, "min": x / 9999, "max": x / 3}

    def train(steps, stat):
        before = used()
        for step in steps:
            records = ({k: stat(v) for k, v in values().items()} for _ in range(RANKS))
            pushes = [
                {"run": "r", "rank": rank, "world_size": RANKS, "started": 1}
                | {"records": [{"seq": step, "step": step, "last": True, "stats": stats}]}
                for rank, stats in enumerate(records)
            ]
            store.commit(*pushes)
        return (used() - before) / len(steps) / RANKS

    def compacted():
        while compaction.compact(store.database, keep=1):
            pass
        return used()

    plain = train(range(8), lambda x: {"sum": x, "count": COUNT})
    whole = train(range(8, 64), summary)
    before = compacted()
    train(range(64, 128), summary)
    each_step = (compacted() - before) / 64
    yield "Disk for a record of 20 sums and counts", f"{plain:,.0f} B"
    yield "Disk for a record of 20 whole summaries", f"{whole:,.0f} B"
    yield "Disk for a compacted step of 1,024 ranks", f"{each_step:,.0f} B"
    total = 2000 * RANKS * whole + 100_000 * (each_step + whole)  # The last is for the blocks.
    yield "Disk for 1,024 ranks × 100,000 steps, projected", f"{total / 1e9:.1f} GB"
    store.database.close()

"""Storing rollouts: disk use over a long run, and pushes beside a flood of uploads."""

import tempfile
import threading
import time
from itertools import count, pairwise
from pathlib import Path

import msgspec
import numpy as np

from rlvitals_service.intake import uploads
from rlvitals_service.store import streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.attachments.saving import RolloutSaver
from rlvitals_service.store.database import Database
from rlvitals_service.store.series import Window
from tests.support.responses import response, upload_body
from tests.support.sidecar import Sidecar

STEPS = 100_000
BUDGET = 16_000_000
ALERTS = (95_001, 61_234, 20_777)


def long_run(folder):
    """Each step uploads two responses of up to 1,200 tokens. The size is that of SQLite's file."""
    lengths = np.random.default_rng(0).integers(50, 1200, (101, 2))
    bodies = [upload_body("long", 0, map(response, pair)) for pair in lengths]
    samples = [uploads.parse_upload(body) for body in bodies]
    database = Database(folder)
    database.checkpoint()
    empty = largest = database.file.stat().st_size
    saver = RolloutSaver(database, BUDGET, lambda _tx, _run: [a for a in ALERTS if a < step])
    for step in range(STEPS):
        saver.save(msgspec.structs.replace(samples[step % len(samples)], step=step), time.time())
        largest = max(largest, database.file.stat().st_size)
    database.checkpoint()
    largest = max(largest, database.file.stat().st_size)
    with database.read() as tx:
        kept = reading.steps(tx, Window(streams.find(tx, "long", "trainer").id))
    database.close()
    assert set(kept) >= {*range(10), *ALERTS, STEPS - 1}
    gaps = [(later - earlier, later) for earlier, later in pairwise(kept)]
    latest = STEPS - max(later for gap, later in gaps if gap > 1)
    yield "Largest growth of the file", f"{(largest - empty) / 1e6:.1f} of {BUDGET / 1e6:g} MB"
    yield "Steps kept", f"{len(kept):,}, with the last {latest}; the widest gap is {max(gaps)[0]}"


def pushes_beside_a_flood(folder):
    """Four connections upload 2.7 MB each time, without a pause, into a budget that is full."""
    sidecar = Sidecar(folder, "--rollout-budget-mb", 32).start()
    steps, done = count(), threading.Event()
    body = upload_body("run", 0, [response(32_000, seed=seed) for seed in range(8)])

    def flood():
        while not done.is_set():
            numbered = body.replace(b'"step":0', b'"step":%d' % next(steps), 1)
            sidecar.request("POST", "/v1/rollouts", body=numbered)

    def push_times():
        spans = []
        for _ in range(300):
            time.sleep(0.01)
            began = time.perf_counter()
            sidecar.step("run", next(steps), {"a": 1})
            spans.append(1000 * (time.perf_counter() - began))
        return "median {:.1f} ms, 99th percentile {:.0f} ms".format(*np.percentile(spans, [50, 99]))

    threads = [threading.Thread(target=flood) for _ in range(4)]
    try:
        yield "A push, alone", push_times()
        for thread in threads:
            thread.start()
        yield "A push, beside the flood", push_times()
    finally:
        done.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        sidecar.stop()


if __name__ == "__main__":
    for measure in (pushes_beside_a_flood, long_run):
        with tempfile.TemporaryDirectory() as name:
            for row in measure(Path(name)):
                print("| {} | {} |".format(*row), flush=True)

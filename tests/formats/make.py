"""Write a sample of this release's database and spool: `python -m tests.formats.make NUMBER`.

Run it once for each new format, and never change a sample that is committed.
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import rlvitals as rv
from tests.support.needs import eventually, free_port
from tests.support.responses import response, upload_body
from tests.support.sidecar import Sidecar

QUERIES = [
    "/v1/series?run=old&metric=rejection_fraction&points=20",
    "/v1/series?run=old&metric=rejection_fraction&by=rank&points=3",
    "/v1/series?run=old&metric=rejection_fraction&attempt=1&from=295",
    "/v1/series?run=old&metric=k3&role=driver&by=task",
    "/v1/detail?run=old&role=driver",
    "/v1/alerts?run=old",
    "/v1/series?run=relaunched&metric=rejection_fraction",
    "/v1/rollouts?run=relaunched",
    "/v1/export?run=many",
    "/v1/series?run=many&metric=whole/7&by=rank",
    "/v1/series?run=many&metric=sliced/7&by=env",
]


def record(step, rejected):
    stats = {"rejection_fraction": {"sum": rejected, "count": 100}}
    return {"seq": step, "step": step, "last": True, "stats": stats}


def log_a_batch(run, url, **options):
    x = torch.tensor([[0.1, -0.2], [1.0, 0.5]])
    rule = rv.Correction(reject=[rv.Reject("seq_mean_k3", 0.1)])
    stats = rv.correct(x, 0 * x, torch.ones(2, 2), rule).stats
    options |= {"config": {"optim": {"lr": 1e-6}, "hub_token": "x"}, "tags": ["sample"]}
    with rv.Reporter(run, url, role="driver", **options) as reporter:
        reporter.log(1, stats.label({"task": ["a", "b"]}, ids=[7, 8]))
        reporter.log(1, rv.Rollouts(x, 0 * x, torch.ones(2, 2), rewards=[0, 1]))
        reporter.end_step(1)


def relaunch_and_lose_a_record(sidecar):
    """Both launches say attempt 0. The second is smaller, and its step 7 never arrives."""
    for size, started, steps in ((2, 1, range(12)), (1, 2, (4, 5, 6, 8, 9))):
        for rank in range(size):
            records = [record(step, 2) | {"seq": step - steps[0]} for step in steps]
            who = {"rank": rank, "world_size": size, "started": started}
            sidecar.push("relaunched", *records, gapless=True, **who)
            for step in (3, 5, 11) if size == 2 else (5,):
                body = upload_body("relaunched", step, [whole_response(), response(2)], **who)
                assert sidecar.request("POST", "/v1/rollouts", body=body).status == 200


def push_many_metrics(sidecar):
    """Records that are stored in sections, with every form that a summary takes there."""
    for rank in (0, 1):
        stats = {}
        for n in range(8):
            x = rank + n / 4
            whole = {"count": 3, "sum": x, "m2": x / 3, "min": -1.0, "max": x}
            parts = {"a": {"count": 1, "sum": x}, "b": {"count": 2, "sum": 0.0}}
            stats[f"lone/{rank}/{n}"] = x
            stats[f"bare/{n}"] = {"count": 2, "sum": x}
            stats[f"whole/{n}"] = whole
            stats[f"batched/{n}"] = whole | {"batches": 2, "mean_sum": x / 7}
            stats[f"sliced/{n}"] = whole | {"by": {"env": parts}}
        sidecar.step("many", 0, stats, rank=rank, world_size=2)


def whole_response():
    """It has every field that a response can have."""
    flags, numbers = np.array([True, False, True]), np.float32([0.5, 1, 2])
    arrays = dict.fromkeys(("mask", "kept", "repeated", "in_prompt"), flags)
    arrays |= {"entropy": numbers, "lag": numbers, "tokens": np.array([5, 6, 5])}
    text = {"pieces": ["a", " é", "a"], "prompt": "Say it."}
    about = {"rewards": {"format": 1.0}, "group": 2, "id": "q7", "labels": {"env": "math"}}
    about |= {"reasons": ("random", "group"), "index": 4, "loops": True, "omitted_tokens": 9}
    return response(3, shift=0.25, **arrays, **text, **about)


def main(target, scratch):
    """It holds blocks, compacted steps, a rollback, rollouts, a config and a notified alert."""
    nowhere = f"http://127.0.0.1:{free_port()}"
    sidecar = Sidecar(scratch, "--keep-rank-steps", 20, "--webhook-url", nowhere).start()
    for attempt, steps in ((1, range(300)), (2, range(297, 300))):
        for rank in (0, 1):
            records = [record(step, 90 if attempt == 2 and rank else 2) for step in steps]
            sidecar.push("old", *records, rank=rank, world_size=2, attempt=attempt, started=attempt)
    relaunch_and_lose_a_record(sidecar)
    push_many_metrics(sidecar)
    log_a_batch("old", sidecar.url, spool_dir=scratch / "spool")
    eventually(lambda: len(sidecar.get(QUERIES[1])["series"]) == 3)
    log_a_batch("spooled", nowhere, spool_dir=target / "spool")
    answers = {query: sidecar.get(query) for query in QUERIES}
    sidecar.stop()
    (target / "answers.json").write_text(json.dumps(answers) + "\n")
    with (
        (sidecar.data_dir / "rlvitals.db").open("rb") as plain,
        gzip.open(target / "rlvitals.db.gz", "wb") as packed,
    ):
        shutil.copyfileobj(plain, packed)


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as name:
        main(folder, Path(name))

"""Forked gloo ranks, and the expected values of a trainer's statistics."""

import multiprocessing
import os
import pickle
import uuid

import pytest
import torch
import torch.distributed as dist

from tests.support.needs import eventually


def on_ranks(folder, size, work, env=()):
    """Return `work()` from each rank. What they patch goes away with them."""
    folder = folder / uuid.uuid4().hex
    folder.mkdir()

    def main(rank):
        os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        (folder / str(rank)).write_bytes(pickle.dumps(work()))
        dist.barrier()

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank,)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    try:
        eventually(lambda: all(r.exitcode == 0 for r in ranks) or any(r.exitcode for r in ranks))
        assert [rank.exitcode for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


def assert_pooled(sidecar, run, step, expected):
    """`expected` has every observation of each metric, or None for a metric that must be absent."""
    for metric, values in expected.items():
        points = [point for point in sidecar.points(run, metric) if point["step"] == step]
        if values is None:
            assert points == [], metric
            continue
        values = torch.as_tensor(values, dtype=torch.float64)
        assert [(p["state"], p["count"]) for p in points] == [("complete", len(values))], metric
        assert points[0]["mean"] == pytest.approx(values.mean().item(), rel=1e-4, abs=1e-7), metric

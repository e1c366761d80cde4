"""The demo's launch faults: its real training for three steps, on one rank and with no sidecar."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rlvitals import Rollouts
from rlvitals_service.demo.scenario import FAULTS, Conditions, FaultName
from rlvitals_service.demo.training import GROUP_SIZE, DemoTrainer
from tests.support.alerts import Watched
from tests.support.store import Store


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("none", []),
        ("shift", ["shift"]),
        ("launch-temperature", ["temperature"]),
        ("top-p", ["truncated_sampling"]),
        ("filler", ["filler"]),
    ],
)
def test_a_launch_fault_is_named_within_three_steps(tmp_path, monkeypatch, name, causes):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    monkeypatch.setattr(dist, "all_reduce", lambda _: None)
    store, fault = Store(tmp_path), FAULTS[FaultName(name)]

    def log(step, logged, **_):
        if isinstance(logged, Rollouts):
            store.upload(step, logged.responses()[::GROUP_SIZE][:20])

    reporter = SimpleNamespace(log=log, end_step=lambda _: None, timer=lambda *_: nullcontext())
    try:
        with torch.random.fork_rng():
            trainer = DemoTrainer(reporter)
            for step in range(3):
                trainer.train(step, fault.at(step, 0) if fault else Conditions())
        assert [alert.cause for alert in Watched(store).alerts()] == causes
    finally:
        store.database.close()

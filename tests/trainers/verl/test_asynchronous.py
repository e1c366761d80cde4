"""The one-step-off and fully asynchronous trainers' own loops, against NumPy."""

import numpy as np
import pytest

from tests.trainers.verl.test_origins import sliced
from tests.trainers.verl.test_training import (
    assert_holds,
    assert_reported,
    observations,
    warnings,
)

THREE_STEPS = {"trainer.total_training_steps": 3}


def steps_by(sidecar, run, role, label):
    found = sliced(sidecar, run, "k3", role, label)
    return {value: [point["step"] for point in points] for value, points in found.items()}


@pytest.mark.parametrize("bypass", [False, True])
def test_one_step_off_is_a_step_behind_after_its_first(loop, sidecar, run, bypass, caplog):
    loop.train("one_step_off", run, THREE_STEPS | (loop.BYPASS if bypass else {}))
    expected, _ = observations(loop.BATCH, loop.rows_of("legacy"), bypass)
    assert_reported(sidecar, run, expected, steps=[1, 2, 3])
    assert len(warnings(caplog, "rlvitals (run")) == bypass  # Bypass mode has no entropy.
    role = "trainer" if bypass else "driver"
    assert steps_by(sidecar, run, role, "lag") == {"0": [1], "1": [2, 3]}
    assert steps_by(sidecar, run, role, "version") == {"0": [1, 2], "1": [3]}


def test_one_step_off_resumes_with_fresh_weights(loop, sidecar, run):
    def resume(trainer):
        trainer._load_checkpoint = lambda: setattr(trainer, "global_steps", 5)

    loop.train("one_step_off", run, {"trainer.total_training_steps": 8}, prepare=resume)
    assert steps_by(sidecar, run, "driver", "lag") == {"0": [6], "1": [7, 8]}
    assert steps_by(sidecar, run, "driver", "version") == {"5": [6, 7], "6": [8]}


@pytest.mark.parametrize("bypass", [False, True])
def test_a_fully_asynchronous_step_is_a_version_s_batches(loop, sidecar, run, bypass, caplog):
    loop.train("fully_async", run, THREE_STEPS | (loop.BYPASS if bypass else {}))
    rows = loop.rows_of("legacy")
    once, _ = observations(loop.BATCH, rows, bypass)
    twice = {role: {n: np.tile(v, 2) for n, v in each.items()} for role, each in once.items()}
    twice["driver"]["verl/fully_async/rollouter/idle_ratio"] = np.array([0.25])
    assert_reported(sidecar, run, twice, steps=[1, 2, 3])
    assert len(warnings(caplog, "rlvitals (run")) == bypass
    role = "trainer" if bypass else "driver"
    assert steps_by(sidecar, run, role, "lag") == {"0": [1, 2, 3], "1": [2, 3]}
    stale = observations(loop.BATCH, [row for row in rows if row % 2], bypass)[0][role]["k3"]
    assert_holds(sliced(sidecar, run, "k3", role, "lag")["1"][0], np.tile(stale, 2), "k3")
    scores = sidecar.points(f"tests/{run}", "reward/math", role="eval")
    assert [point["step"] for point in scores] == [0, 1, 2, 3]
    [described] = [each for each in sidecar.get("/v1/runs")["runs"] if run in each["run"]]
    assert described["state"] == "finished"


def test_the_fully_asynchronous_trainer_says_that_it_has_no_guard(loop, run, monkeypatch, caplog):
    monkeypatch.setenv("RLVITALS_ON_ALERT", "stop")
    loop.train("fully_async", run)
    assert len(warnings(caplog, "RLVITALS_ON_ALERT has no effect")) == 1


@pytest.mark.parametrize("kind", ["one_step_off", "fully_async"])
def test_an_error_in_the_loop_passes_through_and_is_reported(loop, sidecar, run, kind):
    def fail(batch):
        raise MemoryError("no room for the batch")

    with pytest.raises(MemoryError):
        loop.train(kind, run, prepare=lambda trainer: setattr(trainer, "_update_actor", fail))
    [described] = [each for each in sidecar.get("/v1/runs")["runs"] if run in each["run"]]
    assert described["error"] == "MemoryError: no room for the batch"

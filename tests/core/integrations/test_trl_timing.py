"""The phases of a real TRL step, on a clock that only the trainer's own methods move."""

import functools

import pytest

import rlvitals as rv
from rlvitals.reporting import timers
from tests.support.trl import group_trainer


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_each_phase_has_its_own_time(kind, tmp_path, sidecar, run, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timers, "perf_counter", lambda: now[0])
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = group_trainer(tmp_path, kind, **options)

    def costs(name, seconds):
        method = getattr(trainer, name)

        @functools.wraps(method)
        def slow(*args, **kwargs):
            now[0] += seconds
            return method(*args, **kwargs)

        setattr(trainer, name, slow)

    costs("_generate_single_turn", 100)
    costs("_calculate_rewards", 10)
    costs("training_step", 1)
    costs("_save_checkpoint", 1000)
    with rv.attach(trainer, run, sidecar.url):
        trainer.train()

    def seconds(phase):
        return {each["step"]: each["sum"] for each in sidecar.points(run, f"seconds/{phase}")}

    update = trainer.args.gradient_accumulation_steps
    assert seconds("generate") == {1: 100, 3: 100}  # Steps 2 and 4 reuse those rollouts.
    assert seconds("reward") == {1: 10, 3: 10}
    assert seconds("update") == dict.fromkeys([1, 2, 3, 4], update)
    assert seconds("save") == {3: 1000}
    (evaluation,) = seconds("evaluate").values()
    assert evaluation >= 110
    whole = {1: 110 + update, 2: update, 3: 1110 + update + evaluation, 4: update}
    assert seconds("step") == whole

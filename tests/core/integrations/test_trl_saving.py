"""`on_alert` in real TRL, on one process. tests/trainers/trl has a real collapse on two."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import TrainerCallback

import rlvitals as rv
from tests.support.alarm import raise_critical_alert
from tests.support.needs import ROOT, missing
from tests.support.trl import group_trainer

SAVING = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}


def train_with_alert_at_step_3(trainer, sidecar, run, **options):
    class Alarm(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise_critical_alert(sidecar, run, reporter)

    trainer.add_callback(Alarm())
    with rv.attach(trainer, run, sidecar.url, **options) as reporter:
        trainer.train()
    folders = Path(trainer.args.output_dir).glob("checkpoint-*")
    saved = sorted(int(each.name.removeprefix("checkpoint-")) for each in folders)
    return trainer.state.global_step, saved


@pytest.mark.parametrize(
    ("on_alert", "outcome"), [(None, (6, [6])), ("save", (6, [4, 6])), ("stop", (3, [2, 3]))]
)
def test_its_save_displaces_no_other(tmp_path, sidecar, run, monkeypatch, on_alert, outcome):
    monkeypatch.setenv("RLVITALS_ON_ALERT", on_alert or "")
    trainer = group_trainer(tmp_path, **SAVING)
    assert train_with_alert_at_step_3(trainer, sidecar, run) == outcome
    assert trainer.args.save_total_limit == 1


def test_its_save_displaces_no_other_after_a_resume(tmp_path, sidecar, run):
    saving = SAVING | {"save_total_limit": 2}
    trainer = group_trainer(tmp_path, **saving)
    assert train_with_alert_at_step_3(trainer, sidecar, run, on_alert="stop") == (3, [2, 3])
    trainer = group_trainer(tmp_path, **saving | {"max_steps": 4})
    with rv.attach(trainer, run, sidecar.url, on_alert="stop"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert sorted(each.name[-1] for each in tmp_path.glob("checkpoint-*")) == ["2", "3", "4"]
    assert trainer.args.save_total_limit == 2


def test_a_guard_that_cannot_be_set_up_only_warns(tmp_path, sidecar, run, monkeypatch, caplog):
    monkeypatch.setattr("rlvitals.integrations.on_alert.distributed", object)
    trainer = group_trainer(tmp_path, max_steps=2)
    with rv.attach(trainer, run, sidecar.url, on_alert="stop"):
        trainer.train()
    assert trainer.state.global_step == 2
    assert "setting up on_alert" in caplog.text


def test_it_saves_where_only_the_best_model_is_saved(tmp_path, sidecar, run):
    best = {"save_strategy": "best", "metric_for_best_model": "loss"}
    trainer = group_trainer(tmp_path, eval_strategy="steps", eval_steps=3, **best)
    trainer._determine_best_metric = lambda **_: False
    assert train_with_alert_at_step_3(trainer, sidecar, run, on_alert="stop") == (3, [3])


def test_an_alert_names_no_checkpoint_that_was_deleted(tmp_path, sidecar, run):
    trainer = group_trainer(tmp_path, **SAVING | {"max_steps": 4})
    with rv.attach(trainer, run, sidecar.url):
        trainer.train()
    for step in range(1, 7):
        sidecar.step(run, step, {"policy_loss": 1 if step < 4 else "NaN"}, role="critic")
    (alert,) = [each for each in sidecar.alerts(run=run) if each["role"] == "critic"]
    assert (alert["last_good_step"], alert["checkpoint"]) == (3, None)


def test_a_bad_setting_is_refused_and_leaves_the_trainer_alone(tmp_path, run):
    trainer = group_trainer(tmp_path)
    with pytest.raises(ValueError, match=r"on_alert is 'halt'\. Set it to save, stop or off"):
        rv.attach(trainer, run, on_alert="halt")
    assert not hasattr(trainer, "_rlvitals")


def test_ppo_stops_although_its_loop_ignores_the_flag(tmp_path, sidecar, run):
    release = ROOT / ".venv/trl-ppo"
    if not release.exists():
        missing("needs TRL 1.12 in .venv/trl-ppo, which `make test` installs")
    code = f"""
import rlvitals as rv
from tests.support.trl import ppo_trainer
rv.Guard.check = lambda self: "stop"
trainer = ppo_trainer({str(tmp_path)!r})
rv.attach(trainer, {run!r}, {sidecar.url!r}, on_alert="stop")
trainer.train()
assert (trainer.state.global_step, trainer.state.max_steps) == (1, 2)
"""
    path = os.pathsep.join(filter(None, [str(release), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True, timeout=300)
    assert (tmp_path / "checkpoint-1/model.safetensors").exists()

"""`RLVITALS_ON_ALERT` in verl's own loops, with verl's own rotation of checkpoints."""

from pathlib import Path
from unittest import mock

import pytest

from tests.support.alarm import raise_critical_alert
from tests.support.needs import eventually


@pytest.mark.parametrize("kind", ["legacy", "v1", "one_step_off"])
@pytest.mark.parametrize(
    ("action", "last_step", "saved", "kept"),
    [("off", 7, [3, 6, 7], [7]), ("save", 7, [3, 5, 6, 7], [6, 7]), ("stop", 5, [3, 5], [3, 5])],
)
def test_it_acts_on_the_next_step_and_displaces_no_checkpoint(
    loop, sidecar, run, tmp_path, monkeypatch, kind, action, last_step, saved, kept
):
    from verl.utils.checkpoint.checkpoint_manager import BaseCheckpointManager

    monkeypatch.setenv("RLVITALS_ON_ALERT", action)
    manager = BaseCheckpointManager.__new__(BaseCheckpointManager)
    manager.previous_saved_paths, trained, saves = [], [], []

    def save_checkpoint(path, remote_path, step, max_ckpt_to_keep):
        manager.ensure_checkpoint_capacity(max_ckpt_to_keep)
        Path(path).mkdir(parents=True)
        manager.register_checkpoint(path, max_ckpt_to_keep)
        saves.append(step)

    def prepare(trainer):
        workers, update = trainer.actor_rollout_wg, trainer.actor_rollout_wg.update_actor

        def update_actor(batch):
            trained.append(trainer.global_steps)
            if trainer.global_steps == 4:
                raise_critical_alert(sidecar, f"tests/{run}", trainer._rlvitals.reporter)
            return update(batch)

        workers.update_actor, workers.save_checkpoint = update_actor, save_checkpoint
        if kind == "v1":
            trainer.train_dataloader = mock.Mock(state_dict=dict)
            trainer.checkpoint_callback = mock.Mock()

    settings = {"total_training_steps": 7, "save_freq": 3, "max_actor_ckpt_to_keep": 1}
    settings = {f"trainer.{name}": value for name, value in settings.items()}
    loop.train(kind, run, settings | {"trainer.default_local_dir": tmp_path}, prepare=prepare)
    assert (trained[-1], saves) == (last_step, saved)
    assert sorted(int(each.parent.name[12:]) for each in tmp_path.glob("*/actor")) == kept

    def named():
        alerts = sidecar.alerts(run=f"tests/{run}")
        return [each["checkpoint"] for each in alerts if each["role"] == "critic"]

    # The critic's trouble begins at its step 60, so each new checkpoint is the last before it.
    eventually(lambda: named() == [str(tmp_path / f"global_step_{kept[-1]}")])


def test_a_fully_asynchronous_checkpoint_is_named_by_its_version(loop, run, tmp_path):
    noted = mock.Mock()

    def prepare(trainer):
        trainer.actor_rollout_wg.save_checkpoint = mock.Mock()
        trainer._rlvitals.reporter.checkpoint = noted

    settings = {"trainer.save_freq": 1, "trainer.default_local_dir": tmp_path}
    loop.train("fully_async", run, settings, prepare=prepare)
    expected = [mock.call(step, str(tmp_path / f"global_step_{step}")) for step in (1, 2)]
    assert noted.call_args_list == expected

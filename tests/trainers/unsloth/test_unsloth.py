"""The GRPO trainer that Unsloth generates for GPUs trains a tiny model, on the CPU."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest

import rlvitals as rv
from tests.support.configs import recorded
from tests.support.slices import slice_points
from tests.support.syncs import host_syncs

if not find_spec("unsloth"):
    pytest.skip("needs Unsloth; see docs/unsloth.md", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def support(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Unsloth writes its copies into the current folder.
    for name in "ALLOW_CPU", "DISABLE_STATISTICS", "COMPILE_DISABLE":
        monkeypatch.setenv(f"UNSLOTH_{name}", "1")
    for name in "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE":
        monkeypatch.setenv(name, "1")
    import_module("unsloth.models.rl")._patch_trl_rl_trainers("grpo_trainer")
    return import_module("tests.support.trl")


def act_as_unsloths(model):
    """Unsloth's GPU models can't load here. This is all of theirs that its trainer relies on."""

    def replace_logits(module, args, output):
        return args[0] if os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES") == "1" else output

    model.lm_head.register_forward_hook(replace_logits)
    model.for_training = lambda **_: model.train()
    model.for_inference = lambda **_: model.eval()


def test_rewards_are_pooled_and_the_rest_is_its_log(support, tmp_path, sidecar, run, caplog):
    def make():
        trainer = support.group_trainer(tmp_path, optim="adamw_torch", beta=0.0)
        assert type(trainer).__name__ == "UnslothGRPOTrainer"
        trainer.train_dataset = trainer.train_dataset.add_column("task", ["math", "code"] * 8)
        act_as_unsloths(trainer.model)
        return trainer

    unwatched = make()
    syncs = host_syncs(unwatched.train)
    watched, lengths = make(), []
    support.spy(watched, "_generate", lambda result, _: lengths.append(list(map(len, result[1]))))
    with rv.attach(watched, run, sidecar.url, slices=["task"]) as reporter:
        assert host_syncs(watched.train) == syncs
        assert reporter.flush(60)

    assert support.same_weights(watched, unwatched)
    said = [each.getMessage() for each in caplog.records if each.name == "rlvitals"]
    (warning,) = [each for each in said if "is untested" not in each]  # Of the TRL that it copies.
    assert "fused loss" in warning
    assert [
        (p["state"], p["count"], p["mean"]) for p in sidecar.points(run, "response_length")
    ] == [("complete", 12, pytest.approx(sum(each) / 12)) for each in lengths]
    by_task = [
        slice_points(sidecar, run, "response_length", task=each) for each in ("math", "code")
    ]
    assert sum(point["count"] for points in by_task for point in points) == 24
    for metric, name in ("clipfrac", "clip_ratio/region_mean"), ("grad_norm", "grad_norm"):
        logged = [(log["step"], log[name]) for log in watched.state.log_history if name in log]
        assert [(each["step"], each["mean"]) for each in sidecar.points(run, metric)] == logged
        assert any(value for _, value in logged)
    pooled = {
        m: sidecar.get("/v1/series", run=run, metric=m)["pooled"] for m in ("reward", "clipfrac")
    }
    assert (pooled["reward"], pooled["clipfrac"]) == (True, False)


def test_the_config_is_recorded(support, tmp_path, sidecar, run):
    trainer = support.group_trainer(tmp_path, optim="adamw_torch", beta=0.0)
    rv.attach(trainer, run, sidecar.url).close()
    [(_, _, config, _)] = recorded(sidecar, run)
    assert (config["trainer_class"], config["beta"]) == ("UnslothGRPOTrainer", 0.0)

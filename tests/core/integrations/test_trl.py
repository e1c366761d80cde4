"""Real TRL trains a tiny random model, watched through a real sidecar."""

import json
import logging
import os
import random
import re
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import trl

import rlvitals as rv
from rlvitals_service.cli import main
from tests.support.configs import recorded
from tests.support.needs import ROOT, free_port, missing
from tests.support.patience import ROLLOUTS, stretch
from tests.support.slices import slice_points
from tests.support.syncs import host_syncs
from tests.support.trl import (
    EOS,
    LONGEST,
    PROMPTS,
    ExpectedOfGroups,
    assert_reported,
    group_trainer,
    same_weights,
    spy,
)


@pytest.fixture
def train(sidecar, run):
    """Train under watch, and return what should have been reported."""

    def train(trainer, **options):
        expected = ExpectedOfGroups(trainer)
        with rv.attach(trainer, run, sidecar.url) as reporter:
            trainer.train(**options)
            assert reporter.flush(60)
        return expected.values

    return train


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "rlvitals")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "rlvitals"]


def varies(values, metric):
    return len({value for step in values[metric].values() for value in step}) > 1


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_figures_are_pooled_and_training_is_unchanged(
    kind, tmp_path, train, sidecar, run, warnings
):
    options = {"eval_strategy": "steps", "eval_steps": 1, "mask_truncated_completions": True}
    unwatched = group_trainer(tmp_path, kind, **options)
    unwatched.train()
    watched = group_trainer(tmp_path, kind, **options)
    expected = train(watched)

    assert same_weights(watched, unwatched)
    assert all(varies(expected, metric) for metric in expected)
    assert list(expected["reward"]) == [1, 3]  # Steps 2 and 4 reuse those rollouts.
    assert_reported(sidecar, run, expected)
    for name in "entropy", "eval_reward":
        logged = [(log["step"], 1, log[name]) for log in watched.state.log_history if name in log]
        points = sidecar.points(run, f"trl/{name}")
        assert [(each["step"], each["count"], each["mean"]) for each in points] == logged != []
    for role, metric, name in [
        ("trainer", "grad_norm", "grad_norm"),
        ("trainer", "lr", "learning_rate"),
        ("eval", "reward", "eval_reward"),
        ("eval", "reward/brevity", "eval_rewards/brevity/mean"),
    ]:
        logged = [(log["step"], log[name]) for log in watched.state.log_history if name in log]
        points = sidecar.points(run, metric, role=role)
        assert [(each["step"], each["mean"]) for each in points] == logged != []
    assert sidecar.get("/v1/runs", run=run)["runs"][0]["state"] == "finished"
    for absent in "k3", "rejection_fraction":
        assert sidecar.points(run, absent) == []
        assert sum(absent in warning for warning in warnings()) == 1
    assert all("not reporting" in warning for warning in warnings())


@pytest.mark.parametrize(
    "options",
    [
        {"num_iterations": 1, "logging_steps": 5},
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"loss_type": "cispo", "epsilon_high": 1.05},
        {"loss_type": "sapo"},
        {"delta": 1.07},
        {"gradient_checkpointing": True, "steps_per_generation": 6},
    ],
    ids=["on-policy", "gspo", "cispo", "sapo", "delta", "recomputed"],
)
def test_other_losses_and_schedules(options, tmp_path, train, sidecar, run):
    expected = train(group_trainer(tmp_path, max_steps=2, **options))
    assert_reported(sidecar, run, expected)
    assert bool(sidecar.points(run, "clipfrac")) == (options.get("loss_type") != "sapo")


@pytest.mark.parametrize(
    ("kind", "options", "idle"),
    [
        ("GRPO", {}, 8),
        ("GRPO", {"multi_objective_aggregation": "normalize_then_sum"}, 4),
        ("RLOO", {"reward_clip_range": (0, 1)}, 12),
    ],
    ids=["summed", "normalize_then_sum", "clipped"],
)
def test_what_teaches_nothing_follows_trls_advantages(kind, options, idle, tmp_path, sidecar, run):
    # With the weights 1 and 0.5, the groups' sums are all 1, all 1, and 2 to 5.
    first, second = [0, 1, 2, 3, 1, 1, 1, 1, 2, 3, 4, 5], [2, 0, -2, -4] + [0] * 8
    trainer = group_trainer(tmp_path, kind, max_steps=1, **options)
    trainer.reward_funcs = [lambda **_: first, lambda **_: second]
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer.train()
        assert reporter.flush(60)
    assert sum(abs(advantage) < 1e-5 for advantage in trainer._logs["advantages"]) == idle
    expected = {
        "reward": {1: [1] * 8 + [2, 3, 4, 5]},
        "zero_advantage_fraction": {1: [True] * idle + [False] * (12 - idle)},
    }
    assert_reported(sidecar, run, expected)


def inexact_sampler(prompts, trainer):
    """Rollouts with a tool's token in them, and log-probs that are off or missing."""
    rows = [[*random.choices(range(2, 10), k=random.randrange(3, LONGEST)), EOS] for _ in prompts]
    return {
        "prompt_ids": trainer.processing_class(prompts)["input_ids"],
        "completion_ids": rows,
        "logprobs": [[None] + [random.gauss(-2.25, 0.3) for _ in ids[1:]] for ids in rows],
        "env_mask": [[int(place != 2) for place in range(len(ids))] for ids in rows],
    }


def correcting_trainer(folder, mode="token_mask"):
    trainer = group_trainer(
        folder,
        rollout_func=inexact_sampler,
        max_steps=2,
        vllm_importance_sampling_mode=mode,
        vllm_importance_sampling_clip_max=1.3,
        off_policy_mask_threshold=0.0,
    )
    # vLLM needs a GPU, but TRL's correction for it is ordinary tensor code.
    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None)
    return trainer


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("mode", ["token_mask", "sequence_mask", "token_truncate"])
def test_mismatch_is_measured_before_trls_masks_reject(mode, tmp_path, train, sidecar, run):
    expected = train(correcting_trainer(tmp_path, mode))
    assert varies(expected, "k3") and varies(expected, "rejection_fraction")
    assert_reported(sidecar, run, expected)
    assert sidecar.points(run, "k3")[0]["nonfinite"] == 12  # Each rollout's unscored first token.


@pytest.mark.parametrize("same_trainer", [False, True])
def test_a_resume_replaces_the_steps_after_its_checkpoint(same_trainer, tmp_path, sidecar, run):
    options = {"save_strategy": "steps", "save_steps": 2, "eval_on_start": True}
    trainer = group_trainer(tmp_path, **options)
    expected = ExpectedOfGroups(trainer)
    reporter = rv.attach(trainer, run, sidecar.url)
    trainer.train()
    kept = {
        metric: {step: values for step, values in steps.items() if step <= 2}
        for metric, steps in expected.values.items()
    }
    expected.values.clear()
    if not same_trainer:
        assert reporter.flush(60)
        reporter.close()
        trainer = group_trainer(tmp_path, **options)
        expected = ExpectedOfGroups(trainer)
        reporter = rv.attach(trainer, run, sidecar.url)
    trainer.args.max_steps = 3
    with reporter:
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert reporter.flush(60)
    assert list(expected.values["approxkl"]) == [3]
    assert_reported(sidecar, run, kept, expected.values)


def test_the_run_ends_with_train_while_the_process_lives_on(tmp_path, sidecar, run):
    def described():
        return next(each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run)

    def fail(*_):
        raise ConnectionError("the judge at https://me:hunter2@judge is down")

    trainer = group_trainer(tmp_path, max_steps=1)
    expected = ExpectedOfGroups(trainer)
    with rv.attach(trainer, run, sidecar.url):
        trainer.train()
        assert described()["state"] == "finished"
        trainer.evaluate(trainer.train_dataset)
        assert [point["step"] for point in sidecar.points(run, "trl/eval_loss")] == [1]
        assert described()["state"] == "finished"
        assert_reported(sidecar, run, expected.values)
        trainer.training_step = fail
        with pytest.raises(ConnectionError):
            trainer.train()
        error = "ConnectionError: the judge at https://me:[redacted]@judge is down"
        assert (described()["state"], described()["error"]) == ("silent", error)


def test_attaching_again_counts_nothing_twice(tmp_path, train, sidecar, run):
    trainer = group_trainer(tmp_path, max_steps=1)
    reporter = rv.attach(trainer, f"{run}-misnamed", sidecar.url)
    assert rv.attach(trainer, run, sidecar.url) is reporter
    assert_reported(sidecar, run, train(trainer))
    assert sidecar.points(f"{run}-misnamed", "approxkl") == []


def test_it_adds_no_forward_pass_or_collective_and_keeps_no_graph(tmp_path, sidecar, run):
    def calls(trainer):
        made, outputs = [], []
        trainer.model.register_forward_hook(lambda *_: made.append("forward"))
        spy(trainer.accelerator, "gather", lambda *_: made.append("gather"))
        spy(trainer.accelerator, "reduce", lambda *_: made.append("reduce"))
        forward = "_get_per_token_logps_and_entropies"
        spy(trainer, forward, lambda out, *_: outputs.append(weakref.ref(out[0])))
        spy(trainer, "training_step", lambda *_: made.append(outputs[-1]() is None))
        trainer.train()
        return made

    unwatched = calls(group_trainer(tmp_path, max_steps=1))
    watched = group_trainer(tmp_path, max_steps=1)
    with rv.attach(watched, run, sidecar.url):
        assert calls(watched) == unwatched
    assert {"forward", "gather", "reduce", True} == set(unwatched)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize(
    "make",
    [correcting_trainer, lambda folder: group_trainer(folder, "RLOO", max_steps=1)],
    ids=["GRPO", "RLOO"],
)
def test_it_adds_no_host_sync(make, tmp_path, sidecar, run):
    unwatched = host_syncs(make(tmp_path).train)
    watched = make(tmp_path)
    with rv.attach(watched, run, sidecar.url) as reporter:
        assert host_syncs(watched.train) == unwatched
        assert reporter.flush(60)
    assert {"_local_scalar_dense", "tolist"} <= unwatched.keys()
    assert sidecar.points(run, "clipfrac")


def test_a_subclass_that_calls_trls_loss_is_watched(tmp_path, train, sidecar, run):
    class Scaled(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return 2 * super()._compute_loss(model, inputs)

    assert_reported(sidecar, run, train(group_trainer(tmp_path, subclass=Scaled, max_steps=1)))


def test_a_subclass_with_its_own_loss_keeps_its_pooled_rewards(tmp_path, sidecar, run, warnings):
    class Own(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, **_):
            self._metrics["train"]["entropy"].append(0.25)
            return model(inputs["prompt_ids"]).logits.mean()

    trainer = group_trainer(tmp_path, subclass=Own, max_steps=2)
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer.train()
        assert reporter.flush(60)
    (warning,) = warnings()
    assert "Own.compute_loss does not call GRPOTrainer's" in warning
    points = sidecar.points(run, "entropy")
    assert [(each["state"], each["mean"]) for each in points] == [("complete", 0.25)] * 2
    assert [each["count"] for each in sidecar.points(run, "response_length")] == [12]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("_compute_loss", None, r"_compute_loss\(\) is not there"),
        ("_compute_loss", lambda self, model, inputs: 0, "does not use .*per_token_logps"),
        ("_generate_and_score_completions", lambda self, inputs: 0, "does not use .*rewards"),
        ("compute_liger_loss", lambda self: 0, "use_liger_kernel"),
        ("get_tp_size", lambda self: 2, "tensor parallelism"),
    ],
)
def test_a_moved_seam_is_named_once(
    name, value, message, tmp_path, monkeypatch, sidecar, run, warnings
):
    trainer = group_trainer(tmp_path)
    trainer.args.use_liger_kernel = True  # Harmless unless the release has a Liger loss.
    monkeypatch.setattr(trl.GRPOTrainer, name, value, raising=False)
    rv.attach(trainer, run, sidecar.url).close()
    (warning,) = warnings()
    assert re.search(f"{message}.*own log is reported", warning)


def test_without_tensors_the_log_has_the_names_of_an_import(tmp_path, monkeypatch, sidecar, run):
    trainer = group_trainer(
        tmp_path, max_steps=3, logging_steps=2, eval_strategy="steps", eval_steps=2
    )
    with monkeypatch.context() as patch:
        patch.setattr(trl.GRPOTrainer, "get_tp_size", lambda self: 2, raising=False)
        reporter = rv.attach(trainer, run, sidecar.url)
    with reporter:
        trainer.train()
    trainer.state.save_to_json(tmp_path / "trainer_state.json")
    imported = f"{run}-imported"
    path = str(tmp_path / "trainer_state.json")
    monkeypatch.setattr(
        "sys.argv", ["rlvitals", "import", path, "--run", imported, "--url", sidecar.url]
    )
    with pytest.raises(SystemExit, match="0"):
        main()

    def values(run, role):
        roles = sidecar.get("/v1/runs", run=run)["runs"][0]["roles"]
        names = next(each["metrics"] for each in roles if each["role"] == role)
        return {
            name: [(p["step"], p["mean"]) for p in sidecar.points(run, name, role=role)]
            for name in names
        }

    assert values(run, "eval") == values(imported, "eval")
    live, from_file = values(run, "trainer"), values(imported, "trainer")
    for name in "reward", "entropy", "clipfrac", "reward/letters", "grad_norm", "trl/kl":
        assert live[name] == from_file[name] != []
    assert sidecar.get("/v1/series", run=run, metric="entropy")["pooled"] is False


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_slices_follow_each_row_through_the_shuffle(kind, tmp_path, monkeypatch, sidecar, run):
    stretch(monkeypatch, ROLLOUTS)
    trainer = group_trainer(tmp_path, kind, max_steps=2, shuffle_dataset=False)
    tasks = ["math", "code"] * 8
    trainer.train_dataset = trainer.train_dataset.add_column("task", tasks)
    lengths = {"math": [], "code": []}

    def note(result, prompts):
        for prompt, ids in zip(prompts, result[1], strict=True):
            lengths[tasks[PROMPTS.index(prompt)]].append(len(ids))

    spy(trainer, "_generate", note)
    with pytest.raises(ValueError, match="'tsak', but the data set's columns are prompt, task"):
        rv.attach(trainer, run, sidecar.url, slices=["tsak"])
    with rv.attach(trainer, run, sidecar.url, slices=["task"], text=True) as reporter:
        trainer.train()
        assert reporter.flush(60)

    for task, own in lengths.items():
        (point,) = slice_points(sidecar, run, "response_length", task=task)
        assert (point["count"], point["mean"]) == (len(own), pytest.approx(sum(own) / len(own)))
        assert slice_points(sidecar, run, "invalid_fraction", task=task)[0]["count"] == len(own)
        points = slice_points(sidecar, run, "entropy", task=task)
        assert [each["count"] for each in points] == [sum(own)] * 2
    responses = sidecar.get("/v1/rollouts", run=run)["rollouts"]
    assert len(responses) == 12
    for each in responses:
        assert each["labels"]["task"] == tasks[PROMPTS.index(each["prompt"].strip())]


def test_another_object_is_refused(sidecar, run):
    with pytest.raises(TypeError, match=r"GRPOTrainer.*not a dict"):
        rv.attach({}, run, sidecar.url)


def test_a_seam_bypassed_after_set_up_only_warns(tmp_path, sidecar, run, warnings):
    trainer = group_trainer(tmp_path, max_steps=1)
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer._compute_loss = lambda model, inputs: model(inputs["prompt_ids"]).logits.mean()
        assert trainer.train().global_step == 1
        assert reporter.flush(60)
    assert ["bypassed" in warning for warning in warnings()] == [True]
    assert sidecar.points(run, "approxkl") == []
    assert sidecar.points(run, "response_length")[0]["count"] == 12


def launch(kind, folder, run, sidecar, environments):
    """Train in a process for each environment. Each checks its weights against an unwatched run."""
    command = [sys.executable, "-m", "tests.support.trl", kind, str(folder), run, sidecar.url]
    shared = os.environ | {"OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen(command, cwd=ROOT, env=shared | each) for each in environments]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(len(ranks))]


def test_two_processes_pool_their_tokens(tmp_path, sidecar, run):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    job["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    places = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    first, second = launch("GRPO", tmp_path, run, sidecar, places)
    assert first["entropy"] != second["entropy"]
    assert_reported(sidecar, run, first, second)
    assert [point["count"] for point in sidecar.points(run, "trl/entropy")] == [1] * 4


def test_ppo_reports_its_critic_too(tmp_path, sidecar, run):
    release = ROOT / ".venv/trl-ppo"
    if not release.exists():
        missing("needs TRL 1.12 in .venv/trl-ppo, which `make test` installs")
    (expected,) = launch("PPO", tmp_path, run, sidecar, [{"PYTHONPATH": str(release)}])
    assert varies(expected, "clipfrac") and varies(expected, "value_clipfrac")
    assert_reported(sidecar, run, expected)
    assert [point["step"] for point in sidecar.points(run, "trl/policy/approxkl_avg")] == [1, 2]
    passes = sidecar.get("/v1/series", run=run, metric="approxkl", by="update")["series"]
    assert [each["labels"] for each in passes] == [{"update": "0"}, {"update": "1"}]
    for step, rewards in expected["reward"].items():
        shown = sidecar.get("/v1/rollouts", run=run, **{"from": step, "to": step})["rollouts"]
        sampled = zip(rewards, expected["response_length"][step], strict=True)
        found = sorted((each["reward"], each["tokens"]) for each in shown)
        assert found == sorted(each for each in sampled if each[1]) != []
        assert all(each["rollout_logp"] is None and max(each["logp"]) < 0 for each in shown)


def test_each_training_records_its_config(tmp_path, sidecar, run, warnings):
    trainer = group_trainer(tmp_path, max_steps=1, hub_token="not-to-be-sent", temperature=0.9)
    with rv.attach(trainer, run, sidecar.url, tags=["sweep"]) as reporter:
        for rate in (1e-3, 2e-3):
            trainer.args.learning_rate = rate
            trainer.train()
        assert reporter.flush(60)
    (*_, first, tags), (*_, second, later_tags) = recorded(sidecar, run)
    assert tags == later_tags == ["sweep"] and "config" not in " ".join(warnings())
    assert (first["temperature"], first["hub_token"]) == (0.9, "[redacted]")
    assert first["reward_func_names"] == '["letters", "brevity"]'
    assert [key for key, value in first.items() if value == "[redacted]"] == ["hub_token"]
    assert (first["learning_rate"], second["learning_rate"]) == (1e-3, 2e-3)

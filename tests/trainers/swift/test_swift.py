"""Real ms-swift trains a tiny random model with GRPO, watched through a real sidecar."""

import json
import os
import subprocess
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import rlvitals as rv
from tests.support.configs import recorded
from tests.support.needs import ROOT, eventually, free_port
from tests.support.patience import ROLLOUTS, stretch
from tests.support.slices import slice_points
from tests.support.syncs import host_syncs

if not find_spec("swift"):
    pytest.skip("needs ms-swift; see docs/swift.md", allow_module_level=True)

os.environ["HF_HUB_OFFLINE"] = "1"
job = import_module("tests.trainers.swift.swift_job")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _caches_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    stretch(monkeypatch, ROLLOUTS)


def make_trainer(folder, sampler=False, **options):
    """The trainer that `swift rlhf` would train."""

    class Untrained(import_module("swift.pipelines.train.rlhf").SwiftRLHF):
        def train(self, trainer):
            return trainer

    trainer = Untrained(job.arguments(folder, **options)).run()
    if sampler:
        job.stand_in_sampler(trainer)
    return trainer


def assert_reported(points, expected):
    assert expected
    for metric, steps in expected.items():
        found = [(each["step"], each["count"], each["mean"]) for each in points(metric)]
        assert [each for each in found if each[1]] == [
            (step, len(values), pytest.approx(sum(values) / len(values), rel=1e-4, abs=2e-7))
            for step, values in sorted(steps.items())
        ], metric


def logged(folder, name):
    rows = map(json.loads, (folder / "out" / "logging.jsonl").read_text().splitlines())
    return [
        (int(row["global_step/max_steps"].split("/")[0]), pytest.approx(row[name], abs=1e-7))
        for row in rows
        if name in row
    ]


def means(sidecar, run, metric, **query):
    return [(each["step"], each["mean"]) for each in sidecar.points(run, metric, **query)]


MASKING = {"rollout_importance_sampling_mode": "token_mask", "sampler": True}
MASKING |= {"rollout_importance_sampling_threshold": job.CAP}


@pytest.mark.parametrize(
    "options",
    [
        {"delta": job.DELTA, "learning_rate": 3e-2},
        {"importance_sampling_level": "sequence", "overlong_filter": True},
        MASKING,
        MASKING | {"importance_sampling_level": "sequence_token"},
    ],
    ids=["delta", "gspo-overlong", "mask", "gspo-mask"],
)
def test_figures_are_pooled_and_training_is_unchanged(options, tmp_path, sidecar, run, caplog):
    unwatched = make_trainer(tmp_path / "unwatched", **options)
    job.Expected(unwatched)  # It reads tensors too.
    syncs = host_syncs(unwatched.train)
    watched = make_trainer(tmp_path, **options)
    expected = job.Expected(watched).values
    with rv.attach(watched, run, sidecar.url, slices=["task"], text=True) as reporter:
        assert host_syncs(watched.train) == syncs
        assert reporter.flush(60)

    pairs = zip(watched.model.parameters(), unwatched.model.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)
    assert "failed while" not in caplog.text
    for metric, steps in expected["all"].items():
        assert len({value for step in steps.values() for value in step}) > 1 or "zero" in metric, (
            metric
        )
    assert_reported(lambda metric: sidecar.points(run, metric), expected["all"])
    for task in "math", "code":
        assert_reported(partial(slice_points, sidecar, run, task=task), expected[task])
    assert means(sidecar, run, "grad_norm") == logged(tmp_path, "grad_norm") != []

    responses = sidecar.get("/v1/rollouts", run=run, limit=500)["rollouts"]
    for task in "math", "code":
        for step, rewards in expected[task]["reward"].items():
            found = [r for r in responses if (r["step"], r["labels"]["task"]) == (step, task)]
            assert sorted(each["rewards"]["reward"] for each in found) == sorted(rewards)
            assert sorted(len(each["token_ids"]) for each in found) == sorted(
                expected[task]["response_length"][step]
            )
    for each in responses:
        text = "".join(job.WORDS[token] for token in each["token_ids"])
        assert text.count("a") == each["rewards"]["reward/Letters"]


def test_tensors_out_of_reach_leave_the_trainers_log(tmp_path, sidecar, run, caplog):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    trainer = make_trainer(tmp_path, max_steps=2, split_dataset_ratio=0.25, **evaluation)

    class Own(type(trainer)):
        def _compute_loss_and_metrics(self, *args):
            return getattr(super(), "_compute_loss" + "_and_metrics")(*args)

    trainer.__class__ = Own
    with rv.attach(trainer, run, sidecar.url) as reporter:
        trainer.train()
        assert reporter.flush(60)
    assert caplog.text.count("own log is reported") == 1
    for metric, name in ("entropy", "entropy/mean"), ("reward/Letters", "rewards/Letters/mean"):
        assert means(sidecar, run, metric) == logged(tmp_path, name) != []
    assert means(sidecar, run, "reward", role="eval") == logged(tmp_path, "eval_reward") != []
    assert sidecar.points(run, "approxkl") == []


def test_the_command_through_a_plugin_on_two_ranks_and_through_watch(tmp_path, sidecar, run):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        "import tests.trainers.swift.swift_job\n"
        "from rlvitals.integrations.swift import watch\n"
        'watch(slices=["task"])\n'
    )
    options = {"num_iterations": 1, "max_steps": 3, "ddp_backend": "gloo"}
    flags = job.arguments(tmp_path, external_plugins=plugin, **options)
    environment = os.environ | {"RLVITALS_RUN": run, "RLVITALS_URL": sidecar.url}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "logging.jsonl").touch()
    watch = ["watch", tmp_path / "out" / "logging.jsonl", "--run", f"{run}-log"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "rlvitals_service", *watch], env=environment)
    ]
    try:
        for rank in "01":
            own = environment | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(
                subprocess.Popen([sys.executable, "-m", "swift.cli.rlhf", *flags], env=own)
            )
        assert [each.wait(900) for each in processes[1:]] == [0, 0]
        eventually(lambda: len(sidecar.points(f"{run}-log", "reward")) == 3)
    finally:
        for each in processes:
            each.terminate()
            each.wait()

    for metric, name in ("reward", "reward"), ("response_length", "completions/mean_length"):
        own = [
            (step, pytest.approx(value.expected, rel=1e-5))
            for step, value in logged(tmp_path, name)
        ]
        assert means(sidecar, run, metric) == own
        assert [each["count"] for each in sidecar.points(run, metric)] == [24] * 3
        assert means(sidecar, f"{run}-log", metric) == own
    assert means(sidecar, f"{run}-log", "entropy") == logged(tmp_path, "entropy/mean")
    tokens = [round(24 * mean) for _, mean in means(sidecar, run, "response_length")]
    assert [each["count"] for each in sidecar.points(run, "entropy")] == tokens
    assert slice_points(sidecar, run, "entropy", task="code")


def test_the_config_is_recorded(tmp_path, sidecar, run):
    trainer = make_trainer(tmp_path)
    rv.attach(trainer, run, sidecar.url, tags=["sweep"]).close()
    [(_, _, config, tags)] = recorded(sidecar, run)
    assert (config["temperature"], tags) == (trainer.args.temperature, ["sweep"])
    assert "[redacted]" not in config.values()

"""A sidecar and verl's launches, together in a network that has nothing but loopback.

`run` enters that network, and there runs this module as a program.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import ROOT, eventually
from tests.support.sidecar import Sidecar
from tests.trainers.verl.cluster import namespace, task

RUN = "cpu/even"
HEALTHY, FAULTY = "sampler-0", "sampler-1"
WRONG_TEMPERATURE = 0.6
"""verl is told 1.0."""

STEPS, SAVED_STEP, KILLED_AFTER_STEP = 4, 2, 3
RESPONSES = 32
"""In each step."""

_PACKAGE = "tests.trainers.verl.cluster"
_LAUNCH_SECONDS = 1200
_GROUP = 4
_SEPARATE_SAMPLERS = [
    "actor_rollout_ref.hybrid_engine=False",
    "actor_rollout_ref.rollout.checkpoint_engine.backend=file",
    "algorithm.rollout_correction.bypass_mode=False",
    "rollout.n_gpus_per_node=2",
]


def run(scenario, folder):
    """Run one of the functions in `_SCENARIOS`. The sidecar's data is left in `folder`."""
    namespace.skip_unless_supported()
    log = folder / "job.log"
    command = [*namespace.LOOPBACK_ONLY, sys.executable, "-m", __name__, scenario, str(folder)]
    # A dependency of verl installs a package named `tests`, which would hide this repository's.
    (folder / "tests").mkdir()
    (folder / "tests/__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]")
    # Most of a launch goes on imports in a dozen processes, and garbage collection slows them.
    (folder / "sitecustomize.py").write_text("import gc; gc.set_threshold(200_000)")
    env = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT / "metrics_core", ROOT / "service"])),
        "HOME": str(folder),
        "OUTER_NETWORK": namespace.current_network(),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    with namespace.running(command, log, env=env, cwd=folder, start_new_session=True) as job:
        assert job.wait() == 0, log.read_text()


def killed_and_resumed(folder, sidecar):
    """`main_ppo` is killed once it reports `KILLED_AFTER_STEP`. It resumes at `SAVED_STEP`."""
    program = ["verl.trainer.main_ppo", f"trainer.save_freq={SAVED_STEP}"]
    with _launch(folder / "first", sidecar, program, hangs_at_version=KILLED_AFTER_STEP) as first:

        def has_reported():
            time.sleep(1)  # Ray's workers have a low priority, and fast polling would starve them.
            assert first.poll() is None, _end_of_log(folder / "first")
            return all(
                len(sidecar.points(RUN, metric, role=role)) == KILLED_AFTER_STEP
                for role, metric in [("driver", "k3"), ("trainer", "approxkl")]
            )

        eventually(has_reported, _LAUNCH_SECONDS)
    _launch_to_the_end(folder / "second", sidecar, program, seed=2)


def one_step_off(folder, sidecar):
    program = [
        "verl.experimental.one_step_off_policy.main_ppo",
        "hydra.searchpath=[pkg://verl.trainer.config]",
        *_SEPARATE_SAMPLERS,
    ]
    _launch_to_the_end(folder / "first", sidecar, program)


def fully_async(folder, sidecar):
    prompts = RESPONSES // _GROUP
    program = [
        "verl.experimental.fully_async_policy.fully_async_main",
        "data.train_batch_size=0",
        "async_training.require_batches=2",
        "async_training.trigger_parameter_sync_step=1",
        "async_training.staleness_threshold=0.5",
        f"rollout.total_rollout_steps={STEPS * prompts}",
        *_SEPARATE_SAMPLERS,
    ]
    _launch_to_the_end(folder / "first", sidecar, program)


_SCENARIOS = {each.__name__: each for each in [killed_and_resumed, one_step_off, fully_async]}


def _launch_to_the_end(launch, sidecar, program, seed=0):
    with _launch(launch, sidecar, program, seed) as process:
        assert process.wait(_LAUNCH_SECONDS) == 0, _end_of_log(launch)


def _end_of_log(launch):
    return (launch / "console.log").read_text()[-6000:]


@contextmanager
def _launch(launch, sidecar, program, seed=0, hangs_at_version=None):
    """A launch on its own Ray cluster. Leaving the block kills all of it, as a preemption does."""
    launch.mkdir()
    samplers = {
        name: {"temperature": temperature, "seed": seed + i, "hangs_at_version": hangs_at_version}
        for i, (name, temperature) in enumerate({HEALTHY: 1.0, FAULTY: WRONG_TEMPERATURE}.items())
    }
    (launch / "samplers.json").write_text(json.dumps(samplers))
    module, *overrides = program
    command = [*namespace.OWN_PROCESSES, sys.executable, "-m", f"{_PACKAGE}.launch", module]
    command += _overrides(launch.parent) + overrides
    # The paths of Ray's sockets would be too long under pytest's folder.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as ray_folder:
        env = os.environ | {
            "RLVITALS_URL": sidecar.url,
            "LAUNCH_FOLDER": str(launch),
            "VERL_USE_EXTERNAL_MODULES": f"{_PACKAGE}.cpu_platform,{_PACKAGE}.sampler",
            "VERL_ENGINE_DEVICE": "cuda",  # Selects the real FSDP engine.
            "VERL_FILE_LOGGER_PATH": str(launch / "metrics.jsonl"),
            "TORCHDYNAMO_DISABLE": "1",
            "RAY_TMPDIR": ray_folder,
            "RAY_DEDUP_LOGS": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_register_timeout_seconds": str(_LAUNCH_SECONDS),
        }
        with namespace.running(command, launch / "console.log", env=env) as process:
            yield process


def _overrides(folder):
    project, experiment = RUN.split("/")
    groups = {
        "data.": [
            f"train_files={folder}/prompts.parquet",
            f"val_files={folder}/prompts.parquet",
            f"train_batch_size={RESPONSES // _GROUP}",
            "max_prompt_length=8",
            "max_response_length=32",
            "dataloader_num_workers=0",
        ],
        "algorithm.": [
            "adv_estimator=grpo",
            "rollout_correction.rollout_is=token",
            "rollout_correction.rollout_rs=token_k1",
            "rollout_correction.rollout_rs_threshold='0.5_2.0'",
        ],
        "actor_rollout_ref.model.": [
            f"path={folder}/model",
            "use_remove_padding=False",
            "enable_gradient_checkpointing=False",
        ],
        "+actor_rollout_ref.model.": ["override_config.attn_implementation=eager"],
        "actor_rollout_ref.actor.": [
            "strategy=fsdp2",
            "optim.lr=1e-4",
            f"ppo_mini_batch_size={RESPONSES // _GROUP // 2}",
            "ppo_micro_batch_size_per_gpu=4",
        ],
        "actor_rollout_ref.rollout.": [
            "name=cpu",
            f"n={_GROUP}",
            "temperature=1.0",
            "tensor_model_parallel_size=1",
            "calculate_log_probs=True",
            "log_prob_micro_batch_size_per_gpu=8",
            "agent.num_workers=1",
        ],
        "reward.": ["num_workers=1", f"custom_reward_function.path={task.__file__}"],
        "transfer_queue.": ["backend.SimpleStorage.num_data_storage_units=1"],
        "trainer.": [
            f"project_name={project}",
            f"experiment_name={experiment}",
            f"total_training_steps={STEPS}",
            f"default_local_dir={folder}/checkpoints",
            "logger=[console,file]",
            "device=cpu",
            "n_gpus_per_node=2",
            "val_before_train=False",
        ],
        "++ray_kwargs.ray_init.": [
            "address=local",
            "num_cpus=48",
            "num_gpus=4",
            "include_dashboard=False",
            "object_store_memory=200000000",
        ],
    }
    return [prefix + setting for prefix, settings in groups.items() for setting in settings]


def main():
    namespace.require_loopback_only(os.environ["OUTER_NETWORK"])
    scenario, folder = _SCENARIOS[sys.argv[1]], Path(sys.argv[2])
    task.write(folder)
    sidecar = Sidecar(folder).start()
    try:
        scenario(folder, sidecar)
    finally:
        sidecar.stop()
    assert not namespace.packets_without_route(), "Something tried to reach an outside address."


if __name__ == "__main__":
    main()

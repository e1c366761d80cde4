"""Loading the plugin, and reaching Ray's workers. No cluster is started."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def ray_init(loop):
    """`ray.init` as the plugin wraps it, around a function that returns what it was given."""
    from rlvitals.integrations.verl import launch

    ray = SimpleNamespace(init=lambda *, runtime_env=None, job_config=None: runtime_env)
    launch.hook(ray)
    return ray.init


def test_settings_reach_the_workers_and_the_user_s_win(ray_init, sidecar, monkeypatch):
    monkeypatch.setenv("RLVITALS_TOKEN", "secret")
    monkeypatch.setenv("RLVITALS_RUN", "shell")
    monkeypatch.setenv("RLVITALS_RANK", "3")
    monkeypatch.setenv("RLVITALS_TEXT", "1")
    given = {"working_dir": None, "env_vars": {"RLVITALS_RUN": "mine"}}
    expected = {"RLVITALS_URL": sidecar.url, "RLVITALS_TOKEN": "secret", "RLVITALS_RUN": "mine"}
    expected["RLVITALS_TEXT"] = "1"
    assert ray_init(runtime_env=given) == {"working_dir": None, "env_vars": expected}
    assert given["env_vars"] == {"RLVITALS_RUN": "mine"}
    assert ray_init(job_config=object()) is None


def test_a_submitted_job_s_variables_are_not_repeated(ray_init, sidecar, monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
    from ray.runtime_env.runtime_env import _merge_runtime_env

    job = {"env_vars": {"RLVITALS_URL": sidecar.url}}
    assert _merge_runtime_env(job, ray_init()) is None  # Ray's answer to a repeat.
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps({"runtime_env": job}))
    assert _merge_runtime_env(job, ray_init()) == job


def test_ray_can_still_ship_and_verl_dispatch_what_is_wrapped(loop):
    import ray
    from verl.single_controller.base.decorator import MAGIC_ATTR

    method = loop.TrainingWorker.train_mini_batch
    assert hasattr(ray.init, "_rlvitals_hook") and hasattr(method, "_rlvitals_hook")
    assert pickle.loads(ray.cloudpickle.dumps(method)) is method
    assert getattr(method, MAGIC_ATTR)["blocking"] is False


@pytest.mark.parametrize("what", ["function", "module"])
def test_a_moved_seam_stops_the_launch(loop, tmp_path, what):
    copy = tmp_path / "verl"
    shutil.copytree(Path(sys.modules["verl"].__file__).parent, copy)
    tracking = copy / "utils/tracking.py"
    if what == "module":
        tracking.rename(tracking.with_name("logs.py"))
        cause = "the module verl.utils.tracking is not there"
    else:
        tracking.write_text(tracking.read_text().replace("def log(", "def write("))
        cause = "Tracking.log(data, step) is not there"
    command = [sys.executable, "-c", "import verl.utils.tracking"]
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"rlvitals can't watch verl 0.9.1: {cause}" in result.stderr

"""What the driver and the workers must share: the environment's settings, and the step."""

import json
import os
from types import ModuleType
from typing import TypedDict

from rlvitals.integrations.patching import PatchedCall
from rlvitals.integrations.verl.seams import patcher
from rlvitals.reporting.identity import setting

STEP_INFO = "rlvitals"
"""The key under which a batch carries its `StepInfo`."""

_FORWARDED = (
    "URL",
    "TOKEN",
    "RUN",
    "ATTEMPT",
    "ENABLED",
    "SPOOL_DIR",
    "OFFLINE",
    "ON_ALERT",
    "TEXT",
    "SLICES",
    "TAGS",
)


class StepInfo(TypedDict):
    """Sent with each batch for the actor, since workers know neither the run nor the step."""

    run: str
    attempt: int
    default_attempt: bool
    fit: int
    step: int
    first_version: int | None
    ends_step: bool
    ends_run: bool


def hook(ray: ModuleType) -> None:
    # Not verl's own `get_ppo_ray_runtime_env`: verl prints that, and so would print the token.
    patcher.hook(ray, "init", _forward_variables, "runtime_env", "job_config")


def _forward_variables(call: PatchedCall) -> None:
    if call["job_config"] is not None and not call["runtime_env"]:
        return  # A `runtime_env` would replace the one in the job's config.
    environment = dict(call["runtime_env"] or {})
    environment["env_vars"] = _variables() | (environment.get("env_vars") or {})
    call["runtime_env"] = environment


def _variables() -> dict[str, str]:
    # Under `ray job submit`, workers inherit the job's variables, and Ray refuses a repeat.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    inherited = (job.get("runtime_env") or {}).get("env_vars") or {}
    values = {f"RLVITALS_{name}": setting(name) for name in _FORWARDED}
    return {name: value for name, value in values.items() if value and name not in inherited}

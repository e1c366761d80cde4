"""The private functions of slime that the integration hooks or calls."""

import sys
from importlib.util import find_spec
from types import ModuleType

from rlvitals.integrations.seams import Seams

SLIME = Seams("slime")
LOSS, MODEL = "slime.backends.megatron_utils.loss", "slime.backends.megatron_utils.model"
CONTEXT_PARALLEL = "slime.backends.megatron_utils.cp_utils"
PROCESSING = "slime.utils.processing_utils"
ACTOR = "slime.backends.megatron_utils.actor"

_CLIPPING = "ppo_kl", "advantages", "eps_clip", "eps_clip_high", "eps_clip_c"


def logging_modules() -> tuple[list[ModuleType], ModuleType]:
    """The modules through which the actor calls `log_rollout_data`, and the one that has `log`."""
    if find_spec("slime.observability"):
        metrics = SLIME.module("slime.observability.train_metric_utils")
        return [metrics], SLIME.module("slime.observability.logging_utils")
    # Up to v0.3.1 the actor imports the functions by name, so it holds references of its own.
    actors = [sys.modules[ACTOR]] if ACTOR in sys.modules else []
    metrics = SLIME.module("slime.backends.megatron_utils.data")
    return [metrics, *actors], SLIME.module("slime.utils.logging_utils")


def check_seams() -> None:
    """Raise if one has moved, or if slime's loop no longer calls it."""
    model, loss = map(SLIME.module, (MODEL, LOSS))
    require = SLIME.require
    require(model, "train_one_step", "step_id", caller=(model, "train"))
    require(model, "loss_function", "args", "batch", caller=(model, "train_one_step"))
    for name in "setup_model_and_optimizer", "load_checkpoint":
        require(model, name, caller=(model, "initialize_model_and_optimizer"))
    policy_loss = loss, "policy_loss_function"
    require(loss, "get_log_probs_and_entropy", caller=policy_loss)
    require(loss, "compute_policy_loss", *_CLIPPING, caller=policy_loss)
    if hasattr(loss, "compute_cispo_loss"):  # Since v0.3.1.
        require(loss, "compute_cispo_loss", "advantages", "eps_clip_high", caller=policy_loss)
    require(loss, "compute_opsm_mask", caller=policy_loss)
    require(loss, "vanilla_tis_function", "pg_loss", caller=policy_loss)
    require(loss, "load_function", "path", caller=policy_loss)
    shards = SLIME.module(CONTEXT_PARALLEL)
    require(shards, "slice_log_prob_with_cp", "total_length", "response_length")
    metrics, logging = logging_modules()
    for module in metrics:
        require(module, "log_rollout_data", "rollout_id", "rollout_data")
        require(module, "log_perf_data")
    require(logging, "log", "metrics", "step_key")

"""The private functions of slime that the integration hooks or calls."""

from rlvitals.integrations.seams import Seams

SLIME = Seams("slime")
LOSS, MODEL = "slime.backends.megatron_utils.loss", "slime.backends.megatron_utils.model"
CONTEXT_PARALLEL = "slime.backends.megatron_utils.cp_utils"
PROCESSING = "slime.utils.processing_utils"
METRICS, LOGGING = "slime.observability.train_metric_utils", "slime.observability.logging_utils"


def check_seams() -> None:
    """Raise if one has moved, or if slime's loop no longer calls it."""
    model, loss, metrics = map(SLIME.module, (MODEL, LOSS, METRICS))
    require = SLIME.require
    require(model, "train_one_step", "step_id", caller=(model, "train"))
    require(model, "loss_function", "args", "batch", caller=(model, "train_one_step"))
    for name in "setup_model_and_optimizer", "load_checkpoint":
        require(model, name, caller=(model, "initialize_model_and_optimizer"))
    policy_loss = loss, "policy_loss_function"
    require(loss, "get_log_probs_and_entropy", caller=policy_loss)
    require(loss, "compute_policy_loss", "advantages", "eps_clip_high", caller=policy_loss)
    require(loss, "compute_cispo_loss", "advantages", "eps_clip_high", caller=policy_loss)
    require(loss, "compute_opsm_mask", caller=policy_loss)
    require(loss, "vanilla_tis_function", "pg_loss", caller=policy_loss)
    require(loss, "load_function", "path", caller=policy_loss)
    shards = SLIME.module(CONTEXT_PARALLEL)
    require(shards, "slice_log_prob_with_cp", "total_length", "response_length")
    require(metrics, "log_rollout_data", "rollout_id", "rollout_data")
    require(metrics, "log_perf_data")
    require(SLIME.module(LOGGING), "log", "metrics", "step_key")

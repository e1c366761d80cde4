"""Fill a `MicroBatch` from a call of the loss in one of verl's workers."""

from typing import Any

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import HookWarnings, PatchedCall, RecordedCalls
from rlvitals.integrations.verl.correction import read_correction
from rlvitals.integrations.verl.origins import ORIGIN_KEY, VERSION_KEY, Origins


def read_loss(loss: PatchedCall, calls: RecordedCalls, warnings: HookWarnings) -> MicroBatch:
    """Read the loss's arguments, and those of the `calls` that it made."""
    # Without task rewards verl discards the task's loss, and trains on the teacher's own.
    only_distils = _only_distils(loss)
    [policy] = calls["distillation" if only_distils else "policy"]
    # The driver has rejected tokens already, except in bypass mode, where the task's loss does.
    batch = MicroBatch(mask=policy["response_mask"])
    for correction in calls["correction"]:
        batch = read_correction(correction)
        if only_distils:
            batch.kept = batch.weights = None
            warnings.absent("rejection_fraction", "distillation discards the rejection.")

    config, entropy = policy["config"], loss.kwargs["model_output"].get("entropy")
    batch.logp, batch.old_logp = policy["log_prob"], policy["old_log_prob"]
    batch.ref_logp = next((call["ref_logprob"] for call in calls["reference"]), None)
    aligned_entropy = (call.result for call in calls["aligned"] if call["tensor"] is entropy)
    batch.entropy = next(aligned_entropy, None)
    batch.clip = (
        config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low,
        config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high,
    )
    if (mode := _loss_mode(config, only_distils)) in ("vanilla", "ppo_clip"):
        batch.advantages, batch.dual_clip = policy["advantages"], config.get("clip_ratio_c", 3.0)
    elif mode == "gspo":
        batch.advantages, batch.level = policy["advantages"], "sequence"
    else:
        warnings.absent("clipfrac", f"the loss {mode!r} clips neither as PPO nor as GSPO does.")
    # The loss per token is what went into the average that the policy loss returned.
    averaged = (call["loss_mat"] for call in calls["aggregated"] if call.result is policy.result[0])
    batch.loss = next(averaged, None)
    if batch.loss is None:
        warnings.absent("policy_loss", "this loss_mode has no loss per token.")
    return batch


def read_origins(loss: PatchedCall) -> Origins:
    """V1 keeps an agent loop's `extra_fields` together, and the others make a column of each."""
    data = loss.kwargs["data"]

    def column(name: str) -> list[Any]:
        return data.get(name).tolist() if name in data else [None] * len(data)

    def extra(name: str) -> list[Any]:
        if "extra_fields" in data:
            return [(fields or {}).get(name) for fields in column("extra_fields")]
        return column(name)

    return Origins(column("data_source"), extra(ORIGIN_KEY), extra(VERSION_KEY))


def _only_distils(loss: PatchedCall) -> bool:
    """verl binds the distillation's config to its loss with `functools.partial`."""
    config = getattr(loss.function, "keywords", {}).get("distillation_config")
    return config is not None and not config.distillation_loss.use_task_rewards


def _loss_mode(config: Any, only_distils: bool) -> Any:
    if only_distils:
        mode = config.policy_loss_mode
    else:
        mode = config.policy_loss.get("loss_mode", "vanilla")
    if mode == "bypass_mode":
        return config.policy_loss.get("rollout_correction").get("loss_type", "ppo_clip")
    return mode

"""Fill a `MicroBatch` from a call of AReaL's `grpo_loss_fn`."""

import torch
from torch import Tensor

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import HookWarnings, PatchedCall, RecordedCalls
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import unpack


def read_loss(
    loss: PatchedCall, calls: RecordedCalls, warnings: HookWarnings, with_mismatch: bool
) -> MicroBatch:
    """Read the loss's arguments, and those of the `calls` that it made.

    Args:
        with_mismatch: AReaL recomputed no log-probs, so the training pass stands in for them.
    """
    data, surrogate = loss["input_data"], calls["surrogate"][-1]
    logp, computed = surrogate["logprobs"], surrogate.result[1]
    low, high = loss["eps_clip"], loss["eps_clip_higher"]
    clips = "proximal_logprobs" in surrogate
    batch = MicroBatch(
        mask=data["loss_mask"] != 0,
        cu_seqlens=data.get("cu_seqlens") if logp.ndim == 1 else None,
        whole_sequences=logp.ndim == 2 or data.get("cu_seqlens") is not None,
        logp=logp,
        old_logp=surrogate["proximal_logprobs" if clips else "old_logprobs"],
        ref_logp=data.get("ref_logp"),
        entropy=loss["entropy"],
        clip=(low, low if high is None else high),
        loss=computed["loss"],
    )
    if with_mismatch:
        batch.recomputed_logp, batch.rollout_logp = logp, surrogate["old_logprobs"]

    only_distils = data.get("teacher_logp") is not None and data.get("rl_loss_weight", 1.0) == 0
    if only_distils:
        batch.loss = None
        warnings.absent("clipfrac and policy_loss", "distillation discards the PPO loss.")
    elif not clips:
        warnings.absent("clipfrac", "SAPO does not clip.")
    elif loss.get("use_cispo_loss"):
        batch.clipped = computed["clip_mask"]
        warnings.absent("clipfrac_high and clipfrac_low", "CISPO has its own clip.")
    elif surrogate["importance_sampling_level"] == "token":
        batch.advantages, batch.dual_clip = surrogate["advantages"], surrogate["c_clip"]
    else:
        # AReaL's GSPO also averages each sequence's advantages, so only its own flags are right.
        batch.level, batch.clipped = "sequence", computed["clip_mask"]
        batch.split_clipped(computed["importance_weight"])
        if surrogate["c_clip"] is not None:
            batch.clipped_dual = computed["dual_clip_mask"]

    if calls["rejection"] and not only_distils:
        rejection = calls["rejection"][-1]
        batch.kept = rejection.result.loss_mask
        batch.weights, batch.weight_truncated = _weights(rejection)
    elif loss.get("m2_threshold") is not None:
        batch.kept = surrogate["loss_mask"]
    elif calls["rejection"]:
        warnings.absent("rejection_fraction", "distillation discards rejection_sampling.")
    else:
        warnings.absent("rejection_fraction", "no rejection_sampling or M2PO is in use.")
    if not batch.whole_sequences:
        warnings.absent("seq_rejection_fraction", "the micro-batch has no cu_seqlens.")
    return batch


def _weights(rejection: PatchedCall) -> tuple[Tensor, Tensor]:
    """The weights before rejection, and where a bound changed them.

    AReaL returns 0 for a rejected token, so we work its weight out.
    """
    config, result = rejection["config"], rejection.result
    log_ratio = rejection["proximal_logprobs"].float() - rejection["old_logprobs"].float()
    log_ratio = log_ratio.nan_to_num(0.0, 0.0, 0.0)
    if config.level == "sequence" and config.metric == "ratio":
        log_ratio = _sequence_means(log_ratio, rejection["loss_mask"] != 0, rejection["cu_seqlens"])
    weights = unbounded = log_ratio.exp()
    if config.action != "mask":
        weights = weights.clamp(config.lower, config.upper)
    truncated = weights != unbounded
    return torch.where(result.loss_mask != 0, result.behave_imp_weight, weights), truncated


def _sequence_means(values: Tensor, mask: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Give each token the mean of `values` over its sequence's `mask`."""
    if values.ndim == 2:
        return (values * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    first = unpack("log_ratio", values)
    grid = Grid(first, unpack("loss_mask", mask), cu_seqlens)
    totals = grid.sequence_sums((grid.per_token(first) * grid.mask).sum(1))
    return grid.to_tokens(totals / grid.sequence_sums(grid.mask.sum(1)).clamp(min=1))

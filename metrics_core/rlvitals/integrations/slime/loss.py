"""Fill a `MicroBatch` from a call of slime's `loss_function`."""

import inspect
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import HookWarnings, PatchedCall, RecordedCalls
from rlvitals.integrations.slime.seams import CONTEXT_PARALLEL, LOSS

_BUILT_IN_CORRECTIONS = "vanilla_tis_function", "icepop_function"


def read_loss(
    loss: PatchedCall, calls: RecordedCalls, warnings: HookWarnings, whole_sequences: bool
) -> MicroBatch:
    """Read the loss's arguments, and those of the `calls` that it made."""
    args, data = loss["args"], loss["batch"]
    scores, surrogate = calls["scores"][-1].result[1], calls["surrogate"][-1]
    logp = torch.cat(scores["log_probs"])
    sampled, recomputed = _joined(data.get("rollout_log_probs")), _joined(data.get("log_probs"))
    if recomputed is None:  # slime skipped that pass, and uses the training pass in its place.
        recomputed = logp
    batch = MicroBatch(
        mask=_local_mask(data["loss_masks"], data),
        cu_seqlens=[0, *accumulate(map(len, scores["log_probs"]))],
        whole_sequences=whole_sequences,
        logp=logp,
        old_logp=sampled if args.use_rollout_logprobs and sampled is not None else recomputed,
        ref_logp=_joined(data.get("ref_log_probs")),
        rollout_logp=sampled,
        recomputed_logp=recomputed,
        entropy=_joined(scores.get("entropy")),
        clip=(surrogate["eps_clip"], surrogate["eps_clip_high"]),
        loss=surrogate.result[0],
    )
    _read_clip(batch, args.advantage_estimator, surrogate, warnings)
    if sampled is None:
        warnings.absent("k3", "the rollouts have no rollout_log_probs.")
    if not whole_sequences:
        warnings.absent(
            "seq_rejection_fraction, or detail by sequence and length",
            "context parallelism splits sequences.",
        )

    for correction in calls["correction"]:
        batch.loss, batch.weights = correction.result[0], _weights(correction, warnings)
        if batch.weights is not None:
            batch.weight_truncated = correction.result[2].get("tis_clipfrac")
        batch.keep_only(_local_mask(correction.result[1], data))
    for opsm in calls["opsm"]:
        batch.keep_only(opsm.result[0])
    if batch.kept is None:
        warnings.absent("rejection_fraction", "no TIS function or OPSM mask was seen in the loss.")
    return batch


def _read_clip(
    batch: MicroBatch, estimator: str, surrogate: PatchedCall, warnings: HookWarnings
) -> None:
    if estimator == "cispo":
        batch.clipped = surrogate.result[1]
        warnings.absent("clipfrac_high and clipfrac_low", "CISPO has its own clip.")
    elif estimator == "gspo":
        # slime's own ratio is that of the whole sequence, also in a shard, and before rejection.
        ratio, dual_clip = (-surrogate["ppo_kl"]).exp(), surrogate["eps_clip_c"]
        batch.level, batch.clipped = "sequence", surrogate.result[1]
        batch.split_clipped(ratio)
        if dual_clip is not None:
            batch.clipped_dual = (surrogate["advantages"] < 0) & (ratio > dual_clip)
    else:
        batch.advantages, batch.dual_clip = surrogate["advantages"], surrogate["eps_clip_c"]


def _weights(correction: PatchedCall, warnings: HookWarnings) -> Tensor | None:
    """A correction returns only the weighted loss, so its weights are what a loss of 1 becomes.

    Only slime's own corrections are called a second time. A custom one may have side effects.
    """
    function = inspect.unwrap(correction.function)
    if function.__module__ != LOSS or function.__name__ not in _BUILT_IN_CORRECTIONS:
        warnings.absent("is_weight", "a custom TIS function does not return weights.")
        return None
    kwargs = correction.kwargs | {"pg_loss": torch.ones_like(correction.result[0])}
    weights: Tensor = function(*correction.args, **kwargs)[0]
    return weights


def _local_mask(masks: list[Tensor], data: dict[str, Any]) -> Tensor:
    """Cut whole masks to this context-parallel rank's shards, as the log-probs are."""
    shard = import_module(CONTEXT_PARALLEL).slice_log_prob_with_cp
    rows = zip(masks, data["total_lengths"], data["response_lengths"], strict=True)
    # Up to v0.3.0, `--qkv-format bshd` pads all sequences to one length before it cuts them.
    padding = ("bshd", data["max_seq_lens"][0]) if data.get("max_seq_lens") else ()
    return torch.cat([shard(*row, *padding) for row in rows]) != 0


def _joined(tensors: list[Tensor] | None) -> Tensor | None:
    return torch.cat(tensors) if tensors else None

"""Importance weights and rejection, with their statistics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from rlvitals.corrections.config import Correction
from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.groups import Groups, group_index
from rlvitals.tensors.engine.layouts import Offsets, Tokens, repack, unpack
from rlvitals.tensors.engine.metrics.correction import compile_correction
from rlvitals.tensors.engine.metrics.correction_device import apply_correction
from rlvitals.tensors.engine.metrics.lag import with_lag
from rlvitals.tensors.engine.operators import precision
from rlvitals.tensors.engine.reduction import untracked
from rlvitals.tensors.engine.shards import ShardGroup

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True, eq=False)
class Corrected:
    """The result of `correct`. Both tensors have the layout of `logp`, so they may be lists.

    Attributes:
        weights: Detached, in float32 or float64. Rejection does not change them.
        mask: 1 where a token is kept, in the dtype of the caller's mask.
        stats: Mismatch, rejection and weights, all measured before rejection.
    """

    weights: Any
    mask: Any
    stats: Stats


def correct(
    logp: Tokens,
    rollout_logp: Tokens,
    mask: Tokens,
    correction: Correction,
    *,
    groups: Groups | None = None,
    token_kl: Tokens | None = None,
    lag: Tokens | float | None = None,
    cu_seqlens: Offsets | None = None,
    shards: ProcessGroup | None = None,
) -> Corrected:
    """Weigh and reject tokens by `x = logp - rollout_logp`, without waiting for the device.

    The ratio `ρ = e^x` is the trainer's probability over the sampler's, so a token that the
    sampler drew too often gets a weight below 1.

    A token whose `x` is not finite is rejected, has weight 0 and enters no criterion, except that
    ±∞ trips `veto` and -∞ trips `veto_low`.

    Args:
        logp: The trainer's log-probs of the sampled tokens: padded `[sequences, tokens]`, packed
            1-D, a list of 1-D tensors, or jagged.
        rollout_logp: The sampler's, in the same layout.
        mask: Non-zero where a token counts.
        correction: The weights and the rejection criteria.
        groups: An id per sequence, for the `group_*` criteria. A group must be whole in one call.
        token_kl: Per token, from `exact_kl`, for the `*_kl` criteria. They reject a
            sequence in which it is not finite.
        lag: The trainer's policy version less the sampler's, per sequence or per token. Adds
            `staleness` and the slice `lag`. None or NaN stands for a lag that is unknown.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.
        shards: The process group over which sequences are cut. Each of its ranks must make this
            call, with its shard of the same sequences in the same order, and log its own `stats`.
            Sequences and groups are then judged and weighed whole, for one collective.
    """
    if not isinstance(correction, Correction):
        raise TypeError(
            f"correction is a {type(correction).__name__}. Pass Correction(weights=..., "
            "reject=[...]), or Correction.preset(name)."
        )
    compiled = compile_correction(correction)
    shard_group = None if shards is None else ShardGroup(shards)
    first, given_mask = unpack("logp", logp), unpack("mask", mask)
    grid = Grid(first, given_mask, cu_seqlens)
    inputs = [grid.per_token(first), grid.per_token(unpack("rollout_logp", rollout_logp))]
    dtype = precision(*inputs)
    index = None
    if names := [each.name for each in compiled.sequence_criteria if each.unit == "group"]:
        if groups is None:
            raise ValueError(f"{names[0]} needs groups. Pass groups=, an id per sequence.")
        index = group_index(groups, grid.sequences, grid.device)
    if names := [each.name for each in compiled.sequence_criteria if each.plane == "kl"]:
        if token_kl is None:
            raise ValueError(
                f"{names[0]} needs token_kl. Pass token_kl=exact_kl(rollout_logits, logits)."
            )
        inputs.append(grid.per_token(unpack("token_kl", token_kl)))

    # Made outside `untracked`, so that autograd may save them.
    weights = torch.empty_like(grid.counted, dtype=dtype, memory_format=torch.contiguous_format)
    kept = torch.empty_like(weights, dtype=given_mask.data.dtype)
    with untracked():
        measured = apply_correction(compiled, grid, inputs, index, weights, kept, shard_group)
        constants = compiled.token_criteria, compiled.token_weights
        stats = Stats(measured) if lag is None else with_lag(measured, lag, grid, inputs, constants)
    return Corrected(repack(grid.restore(weights), logp), repack(grid.restore(kept), logp), stats)

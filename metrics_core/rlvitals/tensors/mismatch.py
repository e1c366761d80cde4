"""The gap between the sampler and the trainer, and the tokens that it costs."""

import numpy as np
import torch
from torch import Tensor

from rlvitals.stats import Stats
from rlvitals.tensors.engine.kernels import flag, host_k2, host_k3, log_ratio
from rlvitals.tensors.engine.layouts import Grid, Offsets, Tokens, unpack
from rlvitals.tensors.engine.rows import Rows, share
from rlvitals.tensors.engine.table import Columns, Kernel, Planes, Slots, tabulate


def mismatch_stats(
    logp: Tokens, rollout_logp: Tokens, mask: Tokens, *, cu_seqlens: Offsets | None = None
) -> Stats:
    """Measure how far the sampler is from the trainer, from `x = logp - rollout_logp`.

    Args:
        logp: The trainer's log-probs of the sampled tokens: padded `[sequences, tokens]`, packed
            1-D, a list of 1-D tensors, or jagged.
        rollout_logp: The sampler's, in the same layout.
        mask: Non-zero where a token counts. Pass the mask from before rejection.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.

    Returns:
        `k3`, `k1`, `k2`, `abs_log_ratio` and `saturated_fraction`.
    """
    first = unpack("logp", logp)
    grid = Grid(first, unpack("mask", mask), cu_seqlens)
    inputs = grid.per_token(first), grid.per_token(unpack("rollout_logp", rollout_logp))
    return Stats(tabulate(MISMATCH, grid, inputs))


def rejection_stats(mask: Tokens, kept: Tokens, *, cu_seqlens: Offsets | None = None) -> Stats:
    """Measure the mask rate of a trainer that rejects by its own rule.

    Args:
        mask: Non-zero where a token counted before rejection, in any layout.
        kept: Non-zero for what is left, per token or per sequence.
        cu_seqlens: For packed tensors, 0 and then each sequence's end.

    Returns:
        `rejection_fraction` and `seq_rejection_fraction`.
    """
    first = unpack("mask", mask)
    grid = Grid(first, first, cu_seqlens)
    return Stats(tabulate(_REJECTION, grid, [grid.spread(unpack("kept", kept))]))


def mismatch_planes(slots: Slots, mask: Tensor, logp: Tensor, rollout_logp: Tensor) -> Planes:
    planes = log_ratio(slots, mask, logp, rollout_logp)
    planes["abs"] = torch.abs(planes["x"], out=slots["abs"])
    planes["saturated"] = torch.ne(planes["x"], planes["unclamped"], out=slots["saturated"])
    return planes


def _mismatch_metrics(columns: Columns) -> dict[str, Rows]:
    return {
        "k3": columns.values["k3"],
        "k1": columns.values["x"].negated(),
        "k2": columns.values["k2"],
        "abs_log_ratio": columns.values["abs"],
        "saturated_fraction": columns.share(columns.counts["saturated"]),
    }


def _rejection(slots: Slots, mask: Tensor, kept: Tensor) -> Planes:
    return {"rejected": flag(torch.eq, kept, 0.0, slots["rejected"]).mul_(mask)}


def _rejection_metrics(columns: Columns) -> dict[str, Rows]:
    rejected, tokens = columns.counts["rejected"], columns.counts["mask"]
    return {
        "rejection_fraction": share(rejected, tokens),
        "seq_rejection_fraction": share(np.sign(rejected), np.sign(tokens)),
    }


MISMATCH = Kernel(
    mismatch_planes,
    _mismatch_metrics,
    values=("x", "abs", "k2", "k3"),
    images={"abs": np.abs, "k2": host_k2, "k3": host_k3},
    flags=("valid", "saturated"),
    scratch=("ratio",),
    borrowed={"unclamped": "saturated", "series": "abs", "near": "ratio"},
)
_REJECTION = Kernel(_rejection, _rejection_metrics, values=(), flags=("rejected",))

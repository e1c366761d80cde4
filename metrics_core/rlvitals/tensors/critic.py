"""How well the critic predicts the returns, under PPO's value clipping."""

from numbers import Real

import torch
from torch import Tensor

from rlvitals.stats import Stats
from rlvitals.tensors.engine.kernels import finite
from rlvitals.tensors.engine.layouts import Grid, Offsets, Tokens, unpack
from rlvitals.tensors.engine.rows import Rows
from rlvitals.tensors.engine.table import Columns, Kernel, Planes, Slots, tabulate


def value_stats(
    values: Tokens,
    old_values: Tokens,
    returns: Tokens,
    mask: Tokens,
    *,
    clip: float = 0.2,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Measure the critic's clipped loss.

    Args:
        values: The critic's current predictions: padded `[sequences, tokens]`, packed 1-D, a list
            of 1-D tensors, or jagged.
        old_values: Those that the batch was scored with, in the same layout.
        returns: Their targets, per token or per sequence.
        mask: Non-zero where a token counts.
        clip: A clipped prediction stays this close to the old one. `math.inf` clips none.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.

    Returns:
        `value_loss`, half the larger of the clipped and unclipped squared errors, and
        `value_clipfrac`, the share of tokens on which the clipped one is larger.
    """
    if not (isinstance(clip, (float, Real)) and clip >= 0):
        raise ValueError(
            f"clip is {clip!r:.80}. Give a number that is not negative, or math.inf for no clip."
        )
    first = unpack("values", values)
    grid = Grid(first, unpack("mask", mask), cu_seqlens)
    new, old = grid.per_token(first), grid.per_token(unpack("old_values", old_values))
    targets = grid.spread(unpack("returns", returns))
    return Stats(tabulate(_CRITIC, grid, (new, old, targets), (float(clip),)))


def _critic(
    slots: Slots, mask: Tensor, values: Tensor, old_values: Tensor, returns: Tensor, clip: float
) -> Planes:
    # `old + clamp(values - old)` would round, and so seem to clip a value inside the band.
    low = torch.sub(old_values, clip, out=slots["loss"])
    high = torch.add(old_values, clip, out=slots["clipped"])
    clipped_error = torch.clamp(values, low, high, out=slots["loss"]).sub_(returns).abs_()
    error = torch.sub(values, returns, out=slots["valid"]).abs_()
    clipped = torch.gt(clipped_error, error, out=slots["clipped"])
    raw = torch.maximum(clipped_error, error, out=slots["valid"]).square_().mul_(0.5).div_(mask)
    loss, valid = finite(raw, slots["loss"], slots["valid"])
    return {"loss": loss, "valid": valid, "clipped": clipped.mul_(valid)}


def _critic_metrics(columns: Columns) -> dict[str, Rows]:
    return {
        "value_loss": columns.values["loss"],
        "value_clipfrac": columns.share(columns.counts["clipped"]),
    }


_CRITIC = Kernel(_critic, _critic_metrics, values=("loss",), flags=("valid", "clipped"))

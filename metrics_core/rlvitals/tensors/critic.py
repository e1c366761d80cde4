"""How well the critic predicts the returns, under PPO's value clipping."""

from numbers import Real

from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import Offsets, Tokens, unpack
from rlvitals.tensors.engine.measurements import run_kernel
from rlvitals.tensors.engine.metrics.critic import CRITIC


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
    return Stats(run_kernel(CRITIC, grid, (new, old, targets), (float(clip),)))

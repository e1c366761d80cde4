"""The gap between the sampler and the trainer, and the tokens that it costs."""

from collections.abc import Sequence

from torch import Tensor

from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import Offsets, Tokens, unpack
from rlvitals.tensors.engine.measurements import run_kernel
from rlvitals.tensors.engine.metrics.lag import with_lag
from rlvitals.tensors.engine.metrics.mismatch import MISMATCH, REJECTION


def mismatch_stats(
    logp: Tokens,
    rollout_logp: Tokens,
    mask: Tokens,
    *,
    lag: Tokens | float | None = None,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Measure how far the sampler is from the trainer, from `x = logp - rollout_logp`.

    Args:
        logp: The trainer's log-probs of the sampled tokens: padded `[sequences, tokens]`, packed
            1-D, a list of 1-D tensors, or jagged.
        rollout_logp: The sampler's, in the same layout.
        mask: Non-zero where a token counts. Pass the mask from before rejection.
        lag: The trainer's policy version less the sampler's, per sequence or per token. Adds
            `staleness` and the slice `lag`. None or NaN stands for a lag that is unknown.
        cu_seqlens: For packed tensors, 0 and then each sequence's end. Without it a 1-D tensor is
            one sequence.

    Returns:
        Three estimates of KL(sampler ‖ trainer) over the counted tokens: `k3 = e^x - 1 - x`,
        `k1 = -x` and `k2 = x²/2`. Also `abs_log_ratio`, and `saturated_fraction`, the share of
        tokens whose `x` was clamped to ±20. All are 0 when the two agree.
    """
    first = unpack("logp", logp)
    grid = Grid(first, unpack("mask", mask), cu_seqlens)
    inputs = grid.per_token(first), grid.per_token(unpack("rollout_logp", rollout_logp))
    return measure_mismatch(grid, inputs, lag)


def measure_mismatch(grid: Grid, inputs: Sequence[Tensor], lag: Tokens | float | None) -> Stats:
    """`inputs` are the trainer's and the sampler's log-probs, shaped like the grid."""
    measured = run_kernel(MISMATCH, grid, inputs)
    return Stats(measured) if lag is None else with_lag(measured, lag, grid, inputs)


def rejection_stats(mask: Tokens, kept: Tokens, *, cu_seqlens: Offsets | None = None) -> Stats:
    """Measure the mask rate of a trainer that rejects by its own rule.

    Args:
        mask: Non-zero where a token counted before rejection, in any layout.
        kept: Non-zero for what is left, per token or per sequence.
        cu_seqlens: For packed tensors, 0 and then each sequence's end.

    Returns:
        `rejection_fraction`, the share of the tokens in `mask` that are not in `kept`, and
        `seq_rejection_fraction`, the share of non-empty sequences that lost at least one.
    """
    first = unpack("mask", mask)
    grid = Grid(first, first, cu_seqlens)
    return Stats(run_kernel(REJECTION, grid, [grid.spread(unpack("kept", kept))]))

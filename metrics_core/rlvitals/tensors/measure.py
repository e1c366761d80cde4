"""Summaries of anything: losses, lengths, timings."""

from collections.abc import Mapping

from rlvitals.devices.placement import to_device, widest_float
from rlvitals.stats import Stats
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.layouts import Offsets, Tokens, Unpacked, unpack
from rlvitals.tensors.engine.measurements import KernelStats, TensorMeasurement, run_kernel
from rlvitals.tensors.engine.metrics.given import Observations, as_given
from rlvitals.wire import MAX_NAME_LENGTH

_MAX_SEQUENCES = 2**14
"""Without a mask, a longer first dimension is taken for tokens, and gets no row per element."""


def measure(
    values: Mapping[str, Tokens | float],
    mask: Tokens | None = None,
    *,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Summarise each of `values` under its name, in float64.

    Args:
        values: Tensors in any layout, numbers, or lists of numbers. Without `mask`, every element
            is an observation, and for `Stats.label` the first dimension holds the sequences.
        mask: Non-zero where a token counts. A value of its shape is counted over those tokens, and
            one with an element per sequence over the sequences that have such a token. A single
            number is one observation, whatever the mask.
        cu_seqlens: For a packed mask, 0 and then each sequence's end.

    Returns:
        Each name's count, sum, variance and extremes. NaN and ±∞ are only counted, as `nonfinite`.
    """
    if not isinstance(values, Mapping):
        raise TypeError('measure takes values by name. Call it as measure({"loss": loss}).')
    unpacked = [unpack(_checked_name(name), value) for name, value in values.items()]
    if mask is None:
        return Stats(*[_every_element(value) for value in unpacked])
    flags = unpack("mask", mask)
    if flags.data.is_cpu:  # Follow the values, because bringing them here would wait for them.
        for value in unpacked:
            if value.data.ndim and not value.data.is_cpu:
                flags = flags._replace(data=to_device(flags.data, value.data.device))
                break
    grid = Grid(flags, flags, cu_seqlens)
    return Stats(*[_masked(value, grid) for value in unpacked])


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"{name!r:.80} can't name a metric. Use a string of 1 to {MAX_NAME_LENGTH} characters."
        )
    return name


def _every_element(value: Unpacked) -> TensorMeasurement:
    """Count all elements, keeping the first dimension's apart so that labels can slice them."""
    data = value.data
    if not data.ndim:
        return Observations(value.name, data, None)
    if value.is_dense():
        if len(data) > _MAX_SEQUENCES:
            value = Unpacked(value.name, data.flatten())
        elif data.numel() == len(data):
            return Observations(value.name, data, len(data))
        else:
            value = Unpacked(value.name, data.flatten(1))
    return _per_token(value, Grid(value, None))


def _masked(value: Unpacked, grid: Grid) -> TensorMeasurement:
    if not value.data.ndim:
        return Observations(value.name, value.data, None)
    if grid.is_per_token(value):
        return _per_token(value, grid)
    if grid.is_per_sequence(value):
        tokens = grid.sequence_sums(grid.mask.sum(1))
        return Observations(value.name, value.data, grid.sequences, tokens)
    raise grid.shape_error(value, "Or measure it in a call of its own, without this mask.")


def _per_token(value: Unpacked, grid: Grid) -> KernelStats:
    inputs = [grid.per_token(value)]
    return run_kernel(as_given(value.name), grid, inputs, dtype=widest_float(grid.device))

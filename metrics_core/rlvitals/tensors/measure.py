"""Summaries of anything: losses, lengths, timings."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlvitals.readings import Readings
from rlvitals.stats import Part, Stats
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.kernels import finite
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.layouts import Grid, Offsets, Tokens, Unpacked, moved, unpack
from rlvitals.tensors.engine.parcel import Parcel
from rlvitals.tensors.engine.rows import Rows, singles
from rlvitals.tensors.engine.table import Columns, Kernel, Planes, Slots, Table, tabulate
from rlvitals.wire import MAX_NAME_LENGTH

_FEW = 1024
"""Up to this many observations, copying them is cheaper than reducing them on the device."""


def measure(
    values: Mapping[str, Tokens | float],
    mask: Tokens | None = None,
    *,
    cu_seqlens: Offsets | None = None,
) -> Stats:
    """Summarise each of `values` under its name, in float64.

    Args:
        values: Tensors in any layout, numbers, or lists of numbers. Without `mask`, every element
            is an observation.
        mask: Non-zero where a token counts. A value of its shape is counted over those tokens, and
            one with an element per sequence over the sequences that have such a token. A single
            number is one observation, whatever the mask. `Stats.label` needs a mask.
        cu_seqlens: For a packed mask, 0 and then each sequence's end.
    """
    if not isinstance(values, Mapping):
        raise TypeError('measure takes values by name. Call it as measure({"loss": loss}).')
    unpacked = [unpack(_checked(name), value) for name, value in values.items()]
    if mask is None:
        return Stats(*[_every_element(value) for value in unpacked])
    flags = unpack("mask", mask)
    if flags.data.is_cpu:  # Follow the values, because bringing them here would wait for them.
        for value in unpacked:
            if value.data.ndim and not value.data.is_cpu:
                flags = flags._replace(data=moved(flags.data, value.data.device))
                break
    grid = Grid(flags, flags, cu_seqlens)
    return Stats(*[_masked(value, grid) for value in unpacked])


def as_given(name: str) -> Kernel:
    """The kernel that summarises its one input under `name`."""
    return Kernel(_as_given, partial(_named, name), values=("value",), flags=("valid",))


class Observations:
    """A copy of a few values, of which the host counts those with a non-zero `counted`."""

    __slots__ = ("_name", "_parcel", "sequences")

    def __init__(self, name: str, values: Tensor, counted: Tensor | None = None) -> None:
        self._name = name
        self.sequences = None if counted is None else counted.shape[0]
        copy = values.to(_widest(values.device), copy=True)
        self._parcel = Parcel(copy, counted)

    @property
    def nbytes(self) -> int:
        return self._parcel.nbytes

    def read(self, labels: Labels | None = None) -> Readings:
        values, counted = self._parcel.open()
        rows = singles(values.astype(np.float64).ravel(), counted is None or counted != 0)
        return to_readings({self._name: rows}, labels)


def _checked(name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(
            f"{name!r:.80} can't name a metric. Use a string of 1 to {MAX_NAME_LENGTH} characters."
        )
    return name


def _every_element(value: Unpacked) -> Part:
    if value.data.numel() <= _FEW:
        return Observations(value.name, value.data)
    flat = Unpacked(value.name, value.data.reshape(-1))
    table = _tokens(flat, Grid(flat, None))
    table.sequences = None
    return table


def _masked(value: Unpacked, grid: Grid) -> Part:
    if not value.data.ndim:
        return Observations(value.name, value.data)
    if grid.is_per_token(value):
        return _tokens(value, grid)
    if grid.is_per_sequence(value):
        return Observations(value.name, value.data, grid.sequence_sums(grid.mask.sum(1)))
    raise grid.misfit(value, "Or measure it in a call of its own, without this mask.")


def _tokens(value: Unpacked, grid: Grid) -> Table:
    inputs = [grid.per_token(value)]
    return tabulate(as_given(value.name), grid, inputs, dtype=_widest(grid.device))


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _as_given(slots: Slots, mask: Tensor, raw: Tensor) -> Planes:
    raw = torch.div(raw, mask, out=slots["valid"])
    value, valid = finite(raw, slots["value"], slots["valid"])
    return {"value": value, "valid": valid}


def _named(name: str, columns: Columns) -> dict[str, Rows]:
    return {name: columns.values["value"]}

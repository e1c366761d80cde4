"""Bring every tensor layout to one form: a grid `[rows, width]` in which no row mixes sequences.

A padded batch is such a grid already. The other layouts are a run of tokens with offsets, which
`blocks` cuts into rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.placement import to_device
from rlvitals.dtensors import whole_tensor
from rlvitals.tensors.engine.blocks import Blocks, DeviceBlocks, HostBlocks, counted_spans
from rlvitals.tensors.engine.layouts import Offsets, Unpacked
from rlvitals.tensors.engine.segments import segment_maxima

MAX_WIDTH = 2**17
"""Longer padded rows are cut too, so that they fit a cache and float32 counts them."""
SKIP_PADDING_FROM = 2**18
SKIP_PADDING_WIDTH = 2**11
"""A CPU pays for every token, so from this size and this width on it leaves the padding out."""
_MAX_FILL = 0.5
"""In a fuller batch, a copy of the sequences saves too little time for the memory that it takes."""


class Grid:
    """The layout of one call's arguments, taken from the first of them.

    Args:
        skip_padding: Whether tokens outside the mask may be left out of the rows.

    Attributes:
        sequences: How many there are, counting those without tokens.
        counted: `[rows, width]`, non-zero where a token counts. It may be the caller's own mask.
        row_sequence: `[rows]`, each row's sequence, ascending. None when row `i` is sequence `i`.
        unchecked_offsets: Private copies of the offsets that could not be checked without waiting,
            led by the first argument's, for `check_offsets`. Empty if all were checked.
    """

    def __init__(
        self,
        first: Unpacked,
        mask: Unpacked | None,
        cu_seqlens: Offsets | None = None,
        skip_padding: bool = True,
    ) -> None:
        self._first = first
        self.device = first.data.device
        self.tokens = first.data.numel()
        self.unchecked_offsets: list[Tensor] = []
        shape = first.data.shape
        if len(shape) not in (1, 2):
            raise ValueError(
                f"{first.name} has shape {tuple(shape)}. Pass one value per token, as "
                "[sequences, tokens], or as [tokens] with cu_seqlens for several sequences."
            )
        self._given_offsets = (
            first.offsets if cu_seqlens is None else _cu_seqlens(cu_seqlens, first)
        )
        self._ragged = self._given_offsets is not None
        if self._given_offsets is not None:
            self.sequences = self._given_offsets.shape[0] - 1
            name = "cu_seqlens" if first.offsets is None else first.name
            self._check_offsets(self._given_offsets, name)
        else:
            self.sequences = shape[0] if len(shape) == 2 else 1

        if mask is None:
            flags, skip_padding = torch.ones_like(first.data, dtype=torch.bool), False
        else:
            flags = self._checked(mask)
        blocks = self._choose_blocks(flags if skip_padding else None) if self.tokens else None
        self._blocks = blocks
        self.row_sequence = None if blocks is None else blocks.row_sequence
        self.counted = self._to_rows(flags) if blocks is None else blocks.cut_mask(flags)

    @property
    def mask(self) -> Tensor:
        """`counted` as bools."""
        self.counted = self.counted.bool()
        return self.counted

    def is_per_token(self, value: Unpacked) -> bool:
        """Whether it holds a value per token.

        A shape that fits both tokens and sequences is read per token. The exception is a dense
        value beside a ragged first argument, because values per token would be ragged too.
        """
        listed = self._first.offsets is not None and self.tokens > 0
        return self._fits_tokens(value) and not (listed and self.is_per_sequence(value))

    def _fits_tokens(self, value: Unpacked) -> bool:
        shape = value.data.shape
        if self._ragged:
            return shape in ((self.tokens,), (1, self.tokens))
        if value.offsets is None:
            return shape == self._first.data.shape
        return self._has_padded_rows(value.offsets) and shape == (self.tokens,)

    def _has_padded_rows(self, offsets: Tensor) -> bool:
        """Whether these are the rows of the padded batch, as in `[[4, 4, 0], [0, 0, 0]]`."""
        shape = self._first.data.shape
        if len(shape) != 2 or not offsets.is_cpu or torch.compiler.is_compiling():
            return False
        rows, width = shape
        return rows > 0 and np.array_equal(offsets.numpy(), np.arange(rows + 1) * width)

    def is_per_sequence(self, value: Unpacked) -> bool:
        shapes = ((self.sequences,), (self.sequences, 1))
        return value.is_dense() and value.data.shape in shapes

    def per_token(self, value: Unpacked) -> Tensor:
        """Arrange a value per token as `[rows, width]`. Ignore whatever is not under `mask`."""
        return self._to_rows(self._checked(value))

    def _checked(self, value: Unpacked) -> Tensor:
        """A value per token on the grid's device, once it is known to fit."""
        if not self._fits_tokens(value):
            raise self.shape_error(
                value, "If it includes the prompt, slice it to the response tokens."
            )
        if value.offsets is not None and not self._ragged:
            value = Unpacked(value.name, value.data.reshape(self._first.data.shape))
        if value.offsets is not None and value.offsets is not self._given_offsets:
            self._check_offsets(value.offsets, value.name)
        return self.to_device(value.data)

    def _to_rows(self, data: Tensor) -> Tensor:
        if self._blocks is not None:
            return self._blocks.cut(data)
        if not self.tokens:  # A row of no width has no minimum.
            return data.new_zeros(self.sequences, 1)
        return data if data.ndim == 2 else data[None]

    def per_sequence(self, value: Unpacked) -> Tensor:
        """Arrange a value per sequence, or one for all, as `[sequences]`."""
        if not value.data.ndim:
            return self.to_device(value.data).expand(self.sequences)
        if not self.is_per_sequence(value):
            raise self.shape_error(
                value, f"Or give one value for each of {self.sequences} sequences."
            )
        return self.to_device(value.data if value.data.ndim == 1 else value.data[:, 0])

    def spread(self, value: Unpacked) -> Tensor:
        """Like `per_token`, but also take one value per sequence, or one for all."""
        if self.is_per_token(value):
            return self.per_token(value)
        return self.per_row(self.per_sequence(value))[:, None].expand_as(self.counted)

    def sequence_sums(self, rows: Tensor) -> Tensor:
        """Add up values per row, `[rows, ...]`, into `[sequences, ...]`, on the device."""
        return rows if self._blocks is None else self._blocks.sequence_sums(rows)

    def sequence_maxima(self, rows: Tensor) -> Tensor:
        """The highest of each sequence's `[rows, columns]` values. NaN stands for an empty row."""
        if self.row_sequence is None:
            return rows
        return segment_maxima(rows, self.row_sequence, self.sequences)

    def per_row(self, sequences: Tensor) -> Tensor:
        """Give each row its sequence's value."""
        return (
            sequences if self.row_sequence is None else sequences.index_select(0, self.row_sequence)
        )

    def to_tokens(self, sequences: Tensor) -> Tensor:
        """Give each token its sequence's value, in the shape of the first argument."""
        return self.restore(self.per_row(sequences)[:, None].expand_as(self.counted))

    def restore(self, rows: Tensor) -> Tensor:
        """Undo `per_token`. Padding that was skipped gets zeros."""
        shape = self._first.data.shape
        if not self.tokens:
            return rows.new_zeros(shape)
        data = rows if self._blocks is None else self._blocks.join(rows)
        return data if data.shape == shape else data.view(shape)

    def to_device(self, data: Tensor) -> Tensor:
        """Move to the grid's device without waiting for it."""
        if data.device == self.device:
            return data
        if not data.is_cpu:
            raise ValueError(
                f"{self._first.name} is on {self.device} but another argument is on "
                f"{data.device}. Move them to one device."
            )
        return to_device(data, self.device)

    def shape_error(self, value: Unpacked, hint: str) -> ValueError:
        return ValueError(
            f"{value.name} has {_describe(value)} but {self._first.name} has "
            f"{_describe(self._first)}. Give both the same layout and shape. {hint}"
        )

    def _check_offsets(self, offsets: Tensor, name: str) -> None:
        """Check offsets now if that costs no wait. The host checks the others on reading."""
        if offsets.shape[0] != self.sequences + 1:
            raise ValueError(
                f"{name} has {offsets.shape[0] - 1} sequences but {self._first.name} has "
                f"{self.sequences}. Pass the same sequences in every argument."
            )
        first = self._given_offsets
        both = [offsets] if first is None or first is offsets else [first, offsets]
        if all(_is_readable(each) for each in both):
            check_offsets([each.numpy() for each in both], self.tokens, name)
        else:
            new = both[-1:] if self.unchecked_offsets else both
            self.unchecked_offsets += [self.to_device(e).to(torch.int64, copy=True) for e in new]

    def _choose_blocks(self, mask_to_follow: Tensor | None) -> Blocks | None:
        """How to cut the tokens into rows, or None if the sequences are fit to be the rows."""
        is_on_host, width = _is_readable(self._first.data), self._first.data.shape[-1]
        offsets = self.unchecked_offsets[0] if self.unchecked_offsets else self._given_offsets
        if offsets is None:
            is_large = self.tokens >= SKIP_PADDING_FROM and width >= SKIP_PADDING_WIDTH
            if is_on_host and is_large and mask_to_follow is not None:
                starts, lengths = counted_spans(mask_to_follow.reshape(-1, width))
                if lengths.sum() <= _MAX_FILL * self.tokens:
                    return HostBlocks(starts, lengths, self.tokens)
            if width <= MAX_WIDTH:
                return None
            offsets = torch.arange(self.sequences + 1, device=self.device) * width
        if is_on_host and not self.unchecked_offsets:
            edges = offsets.numpy().astype(np.intp)
            return HostBlocks(edges[:-1], edges[1:] - edges[:-1], self.tokens)
        return DeviceBlocks(self.to_device(offsets).long().contiguous(), self.tokens)


def check_offsets(offsets: Sequence[NDArray[Any]], tokens: int, name: str) -> None:
    """Raise unless all the offsets agree, and divide exactly `tokens` tokens."""
    first, *others = [each.tolist() for each in offsets]
    if any(other != first for other in others):
        raise ValueError(
            f"The sequence lengths of {name} differ from the first argument's. "
            "Pass the same sequences, in the same order, in every argument."
        )
    if first[0] != 0 or first[-1] != tokens or first != sorted(first):
        raise ValueError(
            f"The offsets in {name} must rise from 0 to the number of tokens, {tokens}, but are "
            f"{np.array2string(offsets[0], threshold=8)}. "
            "Pass cumulative lengths, with a leading 0."
        )


def _is_readable(data: Tensor) -> bool:
    """Whether its values are on the host, and are no stand-ins of a compiler or a dry run."""
    return not torch.compiler.is_compiling() and data.is_cpu and type(data) is Tensor


def _cu_seqlens(cu_seqlens: Offsets, first: Unpacked) -> Tensor:
    if first.offsets is not None or (first.data.ndim == 2 and first.data.shape[0] != 1):
        raise ValueError(
            f"cu_seqlens is for packed 1-D tensors, but {first.name} has {_describe(first)}. "
            "Leave cu_seqlens out."
        )
    device = cu_seqlens.device if isinstance(cu_seqlens, Tensor) else "cpu"
    offsets = torch.as_tensor(whole_tensor("cu_seqlens", cu_seqlens), device=device)
    too_few = offsets.numel() < (2 if first.data.numel() else 1)
    if offsets.ndim != 1 or too_few or offsets.is_floating_point():
        raise ValueError(
            f"cu_seqlens is {offsets.dtype} of shape {tuple(offsets.shape)}. Pass 1-D integers: "
            "0, then the end of each sequence."
        )
    return offsets


def _describe(value: Unpacked) -> str:
    if value.offsets is None:
        return f"shape {tuple(value.data.shape)}"
    return f"{value.data.numel()} tokens in {value.offsets.shape[0] - 1} ragged sequences"

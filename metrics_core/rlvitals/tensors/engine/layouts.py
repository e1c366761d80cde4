"""Bring every tensor layout to one form: a grid `[rows, width]` in which no row mixes sequences.

A padded batch is such a grid already. The other layouts are a run of tokens with offsets. That
run is cut into blocks of equal width. A sequence has a row for each block that it touches, with the
other sequences' tokens masked out. The number of rows follows from shapes alone, so offsets never
have to leave their device, and one long sequence does not pad all the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.placement import to_device
from rlvitals.dtensors import whole_tensor

Tokens = Tensor | Sequence[Tensor] | Sequence[float] | Sequence[Sequence[float]] | NDArray[Any]
"""Padded `[sequences, tokens]`, flat or packed `[tokens]`, a list of 1-D tensors, or jagged."""
Offsets = Tensor | Sequence[int] | NDArray[Any]

_LISTS = (list, tuple)  # Older versions of torch.compile can't trace `list | tuple`.
MAX_WIDTH = 2**17
"""Longer padded rows are cut into blocks too, so that they fit a cache and float32 counts them."""


class Unpacked(NamedTuple):
    """An argument as one detached dense tensor, with its sequences' offsets if it was ragged."""

    name: str
    data: Tensor
    offsets: Tensor | None = None

    def is_dense(self) -> bool:
        """Whether it is not ragged. An empty list counts as both dense and ragged."""
        return self.offsets is None or self.offsets.shape[0] == 1


def unpack(name: str, value: Tokens | float | None) -> Unpacked:
    """Accept any layout. The result may share memory with `value`."""
    offsets = None
    if value is None:
        raise TypeError(f"{name} is None. Pass a tensor; a mask of ones counts every token.")
    if isinstance(value, Tensor) and not value.is_nested:
        data = whole_tensor(name, value)
    elif isinstance(value, Tensor) and value.layout == torch.jagged:
        jagged: Any = value.contiguous()
        data, offsets = jagged.values(), jagged.offsets()
    elif isinstance(value, Tensor):
        data, offsets = _join(name, value.unbind())
    elif isinstance(value, _LISTS) and not value:
        data, offsets = torch.zeros(0, device="cpu"), torch.tensor([0], device="cpu")
    elif isinstance(value, _LISTS) and _is_sized(value[0]):
        data, offsets = _join(name, on_one_device(name, value))
    elif isinstance(value, _LISTS) and any(isinstance(each, Tensor) for each in value):
        data = _stack(name, on_one_device(name, value))
    else:
        data = _tensor(name, value)
    if data.is_complex() or (offsets is not None and data.ndim != 1):
        raise ValueError(f"{name} must hold one real number per token. Select or reduce the rest.")
    return Unpacked(name, data.detach() if data.requires_grad else data, offsets)


def on_one_device(name: str, values: Iterable[Any]) -> list[Tensor]:
    """A list's items as tensors on one device. Numbers and None, which is NaN, join the rest."""
    tensors = [_tensor(name, each) for each in values]
    devices = [each.device for each in tensors if not each.is_cpu]
    return [to_device(each, devices[0]) for each in tensors] if devices else tensors


def repack(data: Tensor, like: Any) -> Tensor | list[Tensor]:
    """Undo `unpack`. A jagged result shares the offsets of `like`, so that the two combine."""
    if isinstance(like, Tensor) and not like.is_nested:
        return data
    if isinstance(like, Tensor) and like.layout == torch.jagged:
        return _jagged(data, like)
    if isinstance(like, Tensor):
        return torch.nested.as_nested_tensor(torch.split(data, list(map(len, like.unbind()))))
    if isinstance(like, _LISTS) and (not like or _is_sized(like[0])):
        return list(torch.split(data, list(map(len, like))))
    return data


def _jagged(data: Tensor, like: Any) -> Tensor:
    offsets, lengths = like.offsets(), like.lengths()
    if lengths is not None:  # A narrowed view, with gaps between its sequences.
        gaps = offsets[: len(lengths)] + lengths - lengths.cumsum(0)
        positions = gaps.repeat_interleave(lengths, output_size=len(data))
        positions += torch.arange(len(data), device=data.device)
        data = data.new_zeros(like.values().shape).index_copy_(0, positions, data)
    return torch.nested.nested_tensor_from_jagged(data, offsets, lengths)


class Grid:
    """The layout of one call's arguments, taken from the first of them.

    Attributes:
        sequences: How many there are, counting those without tokens.
        counted: `[rows, width]`, non-zero where a token counts. It may be the caller's own mask.
        row_sequence: `[rows]`, each row's sequence, ascending. None when row `i` is sequence `i`.
        offsets: Private copies of every set of offsets that was given, for `check_offsets`.
    """

    def __init__(
        self, first: Unpacked, mask: Unpacked | None, cu_seqlens: Offsets | None = None
    ) -> None:
        self._first = first
        self.device = first.data.device
        self.tokens = first.data.numel()
        self.offsets: list[Tensor] = []
        self.row_sequence: Tensor | None = None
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
            self._keep_offsets(
                self._given_offsets, "cu_seqlens" if first.offsets is None else first.name
            )
        else:
            self.sequences = shape[0] if len(shape) == 2 else 1
            if shape[-1] > MAX_WIDTH:
                self.offsets.append(
                    torch.arange(self.sequences + 1, device=self.device) * shape[-1]
                )

        inside = self._cut_into_blocks(self.offsets[0]) if self.offsets and self.tokens else None
        if mask is None:
            mask = Unpacked("mask", torch.ones_like(first.data, dtype=torch.bool))
        elif inside is not None and mask.data.dtype != torch.bool:
            mask = Unpacked(mask.name, mask.data.bool(), mask.offsets)
        self.counted = self.per_token(mask) if inside is None else self.per_token(mask) & inside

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
        if not self._fits_tokens(value):
            raise self.shape_error(
                value, "If it includes the prompt, slice it to the response tokens."
            )
        if value.offsets is not None and not self._ragged:
            value = Unpacked(value.name, value.data.reshape(self._first.data.shape))
        if value.offsets is not None and value.offsets is not self._given_offsets:
            self._keep_offsets(value.offsets, value.name)
        data = self.to_device(value.data)
        if not self.tokens:  # A row of no width has no minimum.
            return data.new_zeros(self.sequences, 1)
        if self.row_sequence is None:
            return data if data.ndim == 2 else data[None]
        return _windows(data if data.ndim == 1 else data.reshape(-1), self._starts, self._width)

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
        data = self.per_sequence(value)
        return (data if self.row_sequence is None else data[self.row_sequence])[:, None].expand_as(
            self.counted
        )

    def sequence_sums(self, rows: Tensor) -> Tensor:
        """Add up values per row, `[rows, ...]`, into `[sequences, ...]`, on the device."""
        if self.row_sequence is None:
            return rows
        return rows.new_zeros(self.sequences, *rows.shape[1:]).index_add_(
            0, self.row_sequence, rows
        )

    def sequence_maxima(self, rows: Tensor) -> Tensor:
        """The highest of each sequence's `[rows, 1]` values. NaN stands for an empty row."""
        if self.row_sequence is None:
            return rows
        rows = rows.nan_to_num(-math.inf, math.inf, -math.inf)
        maxima = rows.new_full((self.sequences, 1), -math.inf)
        return maxima.scatter_reduce_(0, self.row_sequence[:, None], rows, "amax")

    def per_row(self, sequences: Tensor) -> Tensor:
        """Give each row its sequence's value."""
        return (
            sequences if self.row_sequence is None else sequences.index_select(0, self.row_sequence)
        )

    def restore(self, rows: Tensor) -> Tensor:
        """Undo `per_token`, for values that are zero outside the mask."""
        shape = self._first.data.shape
        if not self.tokens:
            return rows.new_zeros(shape)
        if self.row_sequence is None:
            return rows if len(shape) == 2 else rows[0]
        whole, tail = self.tokens // self._width, self.tokens % self._width
        blocks = rows.new_zeros(whole + 1, self._width).index_add_(0, self._blocks, rows)
        blocks[whole] = blocks[whole].roll(tail)  # It was moved back to fit.
        return blocks.view(-1)[: self.tokens].view(shape)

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

    def _keep_offsets(self, offsets: Tensor, name: str) -> None:
        """Check offsets now if that costs no wait. The host checks the others on reading."""
        if offsets.shape[0] != self.sequences + 1:
            raise ValueError(
                f"{name} has {offsets.shape[0] - 1} sequences but {self._first.name} has "
                f"{self.sequences}. Pass the same sequences in every argument."
            )
        if offsets.is_cpu and not torch.compiler.is_compiling():
            known = [each.numpy() for each in self.offsets[:1] if each.is_cpu]
            check_offsets([*known, offsets.numpy()], self.tokens, name)
        self.offsets.append(self.to_device(offsets).to(torch.int64, copy=True))

    def _cut_into_blocks(self, offsets: Tensor) -> Tensor:
        """Give each row its sequence and its block, and return which of its tokens are its own."""
        self._width = width = _block_width(self.tokens, self.sequences)
        found: Iterable[Tensor]
        if offsets.is_cpu and type(offsets) is Tensor and not torch.compiler.is_compiling():
            # On arrays this small, NumPy's operators take a third as long.
            rows = np.arange(self.tokens // width + self.sequences)
            found = map(
                torch.from_numpy, _locate_rows(np, rows, offsets.numpy(), self.tokens, width)
            )
        else:
            positions = torch.arange(self.tokens // width + self.sequences, device=self.device)
            found = _locate_rows(torch, positions, offsets, self.tokens, width)
        self.row_sequence, self._blocks, self._starts, edges = found
        # Window k of this is true from position `width - k` on. Copying windows beats comparing.
        step = torch.arange(2 * width, device=self.device) >= width
        begun, ended = _windows(step, edges, width).chunk(2)
        return begun ^ ended


def _locate_rows(xp: Any, rows: Any, offsets: Any, tokens: int, width: int) -> Iterable[Any]:
    """Each row's sequence, block and first token, and the windows that mark its two edges.

    `xp` is NumPy or torch, whichever `rows` and `offsets` belong to.
    """
    # Sequence i has the rows from `offsets[i] // width + i` to the next one's.
    firsts = offsets[1:-1] // width + rows[1 : len(offsets) - 1]
    row_sequence = xp.searchsorted(firsts, rows, side="right")
    # A bad index ends the process on a GPU, so bad offsets must not give one.
    blocks = (rows - row_sequence).clip(0, tokens // width)
    begins, ends = blocks * width, offsets[1:][row_sequence]
    starts = begins.clip(None, tokens - width)  # The last block is moved back to fit.
    begins = xp.minimum(xp.maximum(begins, offsets[row_sequence]), ends)
    edges = xp.concatenate((starts - begins, starts - ends)) + width
    return row_sequence, blocks, starts, edges.clip(0, width)


def check_offsets(offsets: Sequence[NDArray[Any]], tokens: int, name: str) -> None:
    """Raise unless all the offsets agree, and divide exactly `tokens` tokens."""
    first = offsets[0]
    if any(not np.array_equal(first, other) for other in offsets[1:]):
        raise ValueError(
            f"The sequence lengths of {name} differ from the first argument's. "
            "Pass the same sequences, in the same order, in every argument."
        )
    if first[0] != 0 or first[-1] != tokens or (first[1:] < first[:-1]).any():
        raise ValueError(
            f"The offsets in {name} must rise from 0 to the number of tokens, {tokens}, but are "
            f"{np.array2string(first, threshold=8)}. Pass cumulative lengths, with a leading 0."
        )


def _windows(flat: Tensor, starts: Tensor, width: int) -> Tensor:
    """Copy `flat[start : start + width]` for each start."""
    if torch.compiler.is_compiling():  # A compiler would make every possible window.
        return flat[starts[:, None] + torch.arange(width, device=flat.device)]
    return flat.unfold(0, width, 1).index_select(0, starts)


def _block_width(tokens: int, sequences: int) -> int:
    """The widest block that wastes at most a quarter of the work, at one block per sequence."""
    for width in (512, 128, 32):
        if tokens >= 4 * width * sequences:
            return width
    return 16 if tokens >= 16 else 1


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


def _is_sized(value: object) -> bool:
    return isinstance(value, _LISTS) or getattr(value, "ndim", 0) > 0


def _tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return whole_tensor(name, value)
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO":
            raise TypeError
        return torch.from_numpy(array.astype(np.float64))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is a {type(value).__name__} that does not hold numbers. Pass a tensor, a "
            "list of 1-D tensors, or numbers."
        ) from None


def _stack(name: str, scalars: Sequence[Tensor]) -> Tensor:
    if any(each.ndim for each in scalars):
        raise ValueError(f"{name} mixes numbers and sequences. Pass a list of one or the other.")
    return torch.stack(list(scalars))


def _join(name: str, sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    for index, each in enumerate(sequences):
        if each.ndim != 1:
            raise ValueError(
                f"{name}[{index}] has shape {tuple(each.shape)}. Pass one 1-D tensor per sequence."
            )
    offsets = [0, *accumulate([each.shape[0] for each in sequences])]
    return torch.cat(list(sequences)), torch.tensor(offsets, device="cpu")


def _describe(value: Unpacked) -> str:
    if value.offsets is None:
        return f"shape {tuple(value.data.shape)}"
    return f"{value.data.numel()} tokens in {value.offsets.shape[0] - 1} ragged sequences"

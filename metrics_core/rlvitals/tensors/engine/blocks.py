"""Cut sequences of any lengths into rows of one width, and join such rows again.

A sequence gets as many rows as it needs, and at least one, so one long sequence does not pad all
the others. There are two ways to do it, because only the host can read lengths without waiting.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from rlvitals.tensors.engine.rows import Indices
from rlvitals.tensors.engine.segments import segment_sums

SLICE_FROM = 256
"""The mean length from which a CPU copies sequences faster one by one than through flags."""


class Blocks(Protocol):
    """One call's way of cutting.

    Attributes:
        row_sequence: `[rows]`, each row's sequence, ascending.
    """

    row_sequence: Tensor

    def cut(self, data: Tensor) -> Tensor:
        """Arrange a value per token as `[rows, width]`. What fills a row up means nothing."""

    def cut_mask(self, mask: Tensor) -> Tensor:
        """Like `cut`, but fill the rows up with zeros."""

    def join(self, rows: Tensor) -> Tensor:
        """Undo `cut`, to give `[tokens]`. A token that was left out gets a zero."""

    def sequence_sums(self, rows: Tensor) -> Tensor:
        """Add up `[rows, ...]` values into `[sequences, ...]`."""


class DeviceBlocks:
    """Cuts by an index for each token. Every size follows from shapes, so no value is read.

    The rows are the run of tokens with a gap of one row's width after each sequence, which keeps
    any two sequences out of one row. So token `t` of the run, in sequence `i`, has the place
    `t + i * width`.
    """

    def __init__(self, offsets: Tensor, tokens: int) -> None:
        sequences = offsets.shape[0] - 1
        self._offsets, self._tokens = offsets, tokens
        self._width = width = _block_width(tokens, sequences)
        self._places = torch.arange((tokens // width + sequences) * width, device=offsets.device)
        places = self._places.view(-1, width)
        later_starts = offsets[1:-1] + places[1:sequences, 0]
        sequence = torch.searchsorted(later_starts, places, right=True)
        self.row_sequence = sequence[:, -1].clone()
        token = torch.sub(places, sequence, alpha=width)
        self._is_token = token < offsets[1:][sequence]
        # A bad index ends the process on a GPU, so bad offsets must not give one.
        self._token = token.clamp_(0, tokens - 1)
        self._token_places: Tensor | None = None

    def cut(self, data: Tensor) -> Tensor:
        return data.reshape(-1)[self._token]

    def cut_mask(self, mask: Tensor) -> Tensor:
        return torch.logical_and(self.cut(mask), self._is_token)

    def join(self, rows: Tensor) -> Tensor:
        if self._token_places is None:
            token = self._places[: self._tokens]
            sequence = torch.searchsorted(self._offsets[1:-1], token, right=True)
            self._token_places = torch.add(token, sequence, alpha=self._width)
        return rows.reshape(-1)[self._token_places]

    def sequence_sums(self, rows: Tensor) -> Tensor:
        return segment_sums(rows, self.row_sequence, self._offsets.shape[0] - 1, is_sorted=True)


class HostBlocks:
    """Copies each sequence to the start of a row. On a CPU that beats an index for each token.

    It works in NumPy, which slices several times as fast as torch does.

    Args:
        starts: Where each sequence begins among the `tokens` of a flattened argument.
    """

    def __init__(self, starts: Indices, lengths: Indices, tokens: int) -> None:
        sequences, total = len(lengths), int(lengths.sum())
        width = _block_width(total, sequences)
        rows = np.maximum(1, (lengths + (width - 1)) // width)
        self.row_sequence = torch.from_numpy(np.arange(sequences).repeat(rows))
        self._first_rows = rows.cumsum() - rows
        self._tokens, self._shape = tokens, (self.row_sequence.shape[0], width)
        places = self._first_rows * width
        if total >= SLICE_FROM * sequences:
            self._in_data, self._in_rows = _slices(starts, lengths), _slices(places, lengths)
        else:
            self._in_data = [_flags(starts, lengths, tokens)]
            self._in_rows = [_flags(places, lengths, math.prod(self._shape))]

    def cut(self, data: Tensor) -> Tensor:
        return _rearranged(data, self._in_data, self._in_rows, self._shape)

    cut_mask = cut

    def join(self, rows: Tensor) -> Tensor:
        return _rearranged(rows, self._in_rows, self._in_data, (self._tokens,))

    def sequence_sums(self, rows: Tensor) -> Tensor:
        with np.errstate(over="ignore", invalid="ignore"):
            return torch.from_numpy(np.add.reduceat(rows.numpy(), self._first_rows))


def counted_spans(mask: Tensor) -> tuple[Indices, Indices]:
    """For each row of a padded mask on the host, the start and length of what is not padding.

    Starts are positions in the flattened mask. Up to 7 tokens of padding remain on either side.
    """
    rows, width = mask.shape
    octets = np.packbits(_as_array(mask.bool()), axis=1) != 0  # Eight times fewer to search.
    begins = 8 * octets.argmax(1)
    ends = np.minimum(8 * (octets.shape[1] - octets[:, ::-1].argmax(1)), width) * octets.any(1)
    return np.arange(rows) * width + begins, ends - begins


def _as_array(given: Tensor) -> NDArray[Any]:
    """A view of the caller's tensor. Its own `numpy()` would forbid ever resizing it again."""
    return from_dlpack(to_dlpack(given.resolve_neg())).numpy()


def _slices(starts: Indices, lengths: Indices) -> list[Any]:
    return list(map(slice, starts.tolist(), (starts + lengths).tolist()))


def _flags(starts: Indices, lengths: Indices, size: int) -> NDArray[np.bool_]:
    """`size` flags, which are true within the sequences."""
    edges = np.empty(2 * len(starts) + 2, np.intp)
    edges[0], edges[1:-1:2], edges[2::2], edges[-1] = 0, starts, starts + lengths, size
    is_sequence: NDArray[np.bool_] = np.arange(len(edges) - 1) % 2 == 1
    return is_sequence.repeat(edges[1:] - edges[:-1])


def _rearranged(
    data: Tensor, sources: Sequence[Any], targets: Sequence[Any], shape: tuple[int, ...]
) -> Tensor:
    """A tensor of zeros, into which each flat index of `sources` is copied to that of `targets`."""
    if data.is_floating_point() and data.element_size() < 4:  # NumPy lacks bfloat16 and float8.
        bits = data.view(torch.int16 if data.element_size() == 2 else torch.int8)
        return _rearranged(bits, sources, targets, shape).view(data.dtype)
    source = _as_array(data).reshape(-1)
    result = np.zeros(shape, source.dtype)
    target = result.reshape(-1)
    for old, new in zip(sources, targets, strict=True):
        target[new] = source[old]
    return torch.from_numpy(result)


def _block_width(tokens: int, sequences: int) -> int:
    """The widest block that wastes at most a quarter of the work, at one block per sequence."""
    for width in (512, 128, 32):
        if tokens >= 4 * width * sequences:
            return width
    return 16

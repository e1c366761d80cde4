"""Scratch memory for the kernels, with every view of it made in advance."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from rlvitals.tensors.engine.table import Kernel

_MAX_SHAPES = 64
_STAGGER = 80
"""Planes that lie a power of two apart would compete for the same cache sets."""


class Workspace:
    """One kernel's planes for one chunk, which are slices of one stack.

    Attributes:
        slots: Each plane by name.
        summed: The values, the flags and the mask.
        values: The values alone.
        peaked: Those that are no images.
        cells: The chunk's result, as `reduce` describes it. The other attributes are its columns.
    """

    def __init__(self, kernel: Kernel, stack: Tensor) -> None:
        self.slots = dict(zip(kernel.names(), stack.unbind(), strict=True))
        for name, lender in kernel.borrowed.items():
            self.slots[name] = self.slots[lender]
        k, extras = len(kernel.values), kernel.totals + kernel.peaks
        sizes = [k + len(kernel.flags) + 1, k, k, k - len(kernel.images), len(extras)]
        self.summed, self.values, self.peaked = stack[: sizes[0]], stack[:k], stack[: sizes[3]]
        self.cells = stack.new_empty((sum(sizes), stack.shape[1], 1))
        self.sums, self.roots, self.lows, self.highs, rest = self.cells.split_with_sizes(sizes)
        self.totals, self.counts = self.sums[:k], self.sums[k]
        self.extras = {name: rest[i] for i, name in enumerate(extras)}


class _Reused(threading.local):
    """The CPU's allocator hands a large block back to the system, and faults it in again next time.

    That can cost more than the arithmetic, so each thread keeps one block, as large as one chunk.
    """

    def __init__(self) -> None:
        self.memory: Tensor | None = None
        self.spaces: dict[tuple[Kernel, torch.Size, torch.dtype], Workspace] = {}

    def get(self, kernel: Kernel, like: Tensor, dtype: torch.dtype) -> Workspace:
        shape = like.shape
        if (space := self.spaces.get((kernel, shape, dtype))) is None:
            count, stride = len(kernel.names()), shape.numel() + _STAGGER
            size = count * stride * dtype.itemsize
            if self.memory is None or size > len(self.memory):
                self.spaces.clear()
                self.memory = like.new_empty(size, dtype=torch.uint8)
            elif len(self.spaces) >= _MAX_SHAPES:
                self.spaces.clear()
            stack = (
                self.memory[:size].view(dtype).as_strided((count, *shape), (stride, shape[1], 1))
            )
            space = self.spaces[kernel, shape, dtype] = Workspace(kernel, stack)
        return space


_reused = _Reused()


def workspace(kernel: Kernel, like: Tensor, dtype: torch.dtype) -> Workspace:
    """Planes shaped like `like`. Use them in inference mode, until this thread's next call."""
    if like.is_cpu and type(like) is Tensor and like.numel():
        return _reused.get(kernel, like, dtype)
    return Workspace(kernel, like.new_empty((len(kernel.names()), *like.shape), dtype=dtype))

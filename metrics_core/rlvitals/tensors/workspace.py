"""Scratch memory for the kernels."""

import math
import threading

import torch
from torch import Tensor

_MAX_SHAPES = 64

Workspace = tuple[Tensor, tuple[Tensor, ...]]


class _Reused(threading.local):
    """The CPU's allocator hands a large block back to the system, and faults it in again next time.

    That can cost more than the arithmetic, so each thread keeps one block, as large as one chunk.
    """

    def __init__(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.views: dict[tuple[tuple[int, ...], torch.dtype], Workspace] = {}

    def get(self, shape: tuple[int, ...], dtype: torch.dtype) -> Workspace:
        if (shape, dtype) not in self.views:
            size = math.prod(shape) * dtype.itemsize
            if size > len(self.memory):
                self.memory = self.memory.new_empty(size)
                self.views.clear()
            elif len(self.views) >= _MAX_SHAPES:
                self.views.clear()
            stack = self.memory[:size].view(dtype).view(shape)
            self.views[shape, dtype] = stack, stack.unbind()
        return self.views[shape, dtype]


_reused = _Reused()


def workspace(count: int, like: Tensor, dtype: torch.dtype) -> Workspace:
    """Return `count` planes shaped like `like`, as one stack and one by one.

    Use them in inference mode, and only until this thread's next call.
    """
    shape = (count, *like.shape)
    if like.is_cpu and type(like) is Tensor and like.numel():
        return _reused.get(shape, dtype)
    stack = like.new_empty(shape, dtype=dtype)
    return stack, stack.unbind()

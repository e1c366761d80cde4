"""Sums and maxima of the values that share an index, with the same bits in every run."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_HAS_EMBEDDING_BAG = ("cpu", "cuda", "meta")


def segment_sums(values: Tensor, index: Tensor, count: int, is_sorted: bool = False) -> Tensor:
    """Add up `[n, ...]` values into `[count, ...]`, by an `[n]` index that is below `count`.

    On CUDA, `index_add_` adds in whatever order its threads run, which only integers forgive.
    `embedding_bag` gives each sum to one thread, which adds in the order of the values.
    """
    shape = count, *values.shape[1:]
    is_exact = not values.is_floating_point() or not values.numel()
    if is_exact or values.device.type not in _HAS_EMBEDDING_BAG:
        return values.new_zeros(shape).index_add_(0, index, values)
    order = numbers = torch.arange(max(count, index.shape[0]), device=index.device)
    if not is_sorted:
        index, order = index.sort(stable=True)
    starts = torch.searchsorted(index, numbers[:count])
    table = values.reshape(values.shape[0], -1).contiguous()
    return embedding_bag(order[: index.shape[0]], table, starts, mode="sum").view(shape)


def segment_maxima(values: Tensor, index: Tensor, count: int) -> Tensor:
    """Likewise the highest of `[n]` or `[n, columns]` values. NaN is ignored, and none gives -∞."""
    values = values.nan_to_num(-math.inf, math.inf, -math.inf)
    index = index if values.ndim == 1 else index[:, None].expand_as(values)
    maxima = values.new_full((count, *values.shape[1:]), -math.inf)
    return maxima.scatter_reduce_(0, index, values, "amax")

"""Join what the ranks of a process group know of sequences that are cut between them.

Every rank of the group holds a shard of each sequence, in the same order. A shard may be empty.
Only a few numbers for each sequence travel, and never the tokens.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from rlvitals.devices.placement import widest_float
from rlvitals.tensors.engine.grid import Grid
from rlvitals.tensors.engine.memory import MemoryLayout

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class ShardGroup:
    """The caller's `shards=`, once it is checked.

    Attributes:
        counts_sequences: True on the group's first rank alone, so that each sequence counts once.
    """

    def __init__(self, group: ProcessGroup) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"shards is {group!r:.80}. Pass the process group over which sequences are cut, "
                'such as mesh.get_group("cp"). This rank must belong to it.'
            )
        self._group = group
        self.counts_sequences = dist.get_rank(group) == 0

    def add_up(self, counts: Tensor) -> Tensor:
        """The sum of `counts` over the ranks, by one collective."""
        return self._gather(counts).sum(0)

    def whole_outputs(self, layout: MemoryLayout, grid: Grid, outputs: Tensor) -> Tensor:
        """A kernel's outputs with one row for each whole sequence, by one collective.

        Sums, minima and maxima are those of the whole. `root_m2` means nothing afterwards.
        """
        statistics = [statistic for statistic, _ in layout.outputs]
        is_sum, is_min = grid.to_device(
            torch.tensor(
                [[each == kind for each in statistics] for kind in ("sum", "min")], device="cpu"
            )
        )
        # A minimum travels negated, as a maximum. NaN stands for a row without tokens.
        rows = outputs[..., 0].T
        rows = torch.where(is_min, -rows, rows).nan_to_num(-math.inf, math.inf, -math.inf)
        rows = torch.where(is_sum, grid.sequence_sums(rows), grid.sequence_maxima(rows))
        # One dtype for all ranks, because an empty shard may not have the others'.
        shards = self._gather(rows.to(widest_float(rows.device)))
        whole = torch.where(is_sum, shards.sum(0), shards.amax(0))
        return torch.where(is_min, -whole, whole).T[..., None].to(outputs.dtype)

    def _gather(self, own: Tensor) -> Tensor:
        """Every rank's tensor, as `[ranks, ...]`. All ranks then add in the same order."""
        # Gloo fills the result on a thread of its own, which may not write to inference tensors.
        with torch.inference_mode(False):
            shape = dist.get_world_size(self._group), *own.shape
            gathered = torch.empty(shape, dtype=own.dtype, device=own.device)
            dist.all_gather(list(gathered.unbind()), own.contiguous(), self._group)
        return gathered

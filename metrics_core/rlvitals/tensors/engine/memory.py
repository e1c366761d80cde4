"""Where a kernel's planes and outputs lie in memory. Every other module asks for them by name.

Planes are slices of one tensor, `[planes, rows, width]`, and outputs of another,
`[outputs, rows, 1]`. Planes that get the same reduction lie side by side, so that one operator
reduces them all.
"""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

Statistic = Literal["sum", "min", "max", "root_m2"]
"""What a plane's row is reduced to. `root_m2` is the root of its summed squared deviations."""

_MAX_CACHED_WORKSPACES = 64
_PLANE_PADDING = 80
"""Elements between planes. Planes a power of two apart would compete for the same cache sets."""


class MemoryLayout:
    """The order of one kernel's planes and outputs. `Kernel` describes the arguments.

    Attributes:
        planes: Those that have memory of their own.
        outputs: Each is a statistic and the plane that it reduces. For a row without valid tokens,
            only the sums of `values` mean anything.
    """

    def __init__(
        self,
        values: Sequence[str],
        derived_maxima: Collection[str],
        flags: Sequence[str],
        extra_outputs: Sequence[tuple[Statistic, str]],
        scratch: Sequence[str],
        aliases: Mapping[str, str],
    ) -> None:
        self.with_max = [name for name in values if name not in derived_maxima]
        self.values = self.with_max + [name for name in values if name in derived_maxima]
        self.summed = [*self.values, *flags, "mask"]
        self.extra_outputs, self.aliases = extra_outputs, aliases
        extra_planes = {name: None for _, name in extra_outputs}
        self.planes = (*self.summed, *extra_planes, *scratch)
        self.outputs: list[tuple[Statistic, str]] = [("sum", name) for name in self.summed]
        self.outputs += [("root_m2", name) for name in self.values]
        self.outputs += [("min", name) for name in self.values]
        self.outputs += [("max", name) for name in self.with_max]
        self.outputs += extra_outputs
        # Older versions of torch.compile can't trace tuples as keys.
        self._index = {s + " " + name: i for i, (s, name) in enumerate(self.outputs)}

    def get(self, outputs: Any, statistic: Statistic, plane: str) -> Any:
        """One output for every row, from the tensor that `reduce` returned or its host copy."""
        return outputs[self._index[statistic + " " + plane]]

    def stack(
        self, outputs: Mapping[Statistic, Mapping[str, Tensor]], dtype: torch.dtype
    ) -> Tensor:
        """Put outputs that were computed one by one into the order that `get` expects."""
        return torch.stack([outputs[s][name].to(dtype) for s, name in self.outputs])


class Workspace:
    """Memory for one chunk of an eager kernel. Views cost time, so all are made in advance.

    Attributes:
        slots: Each plane, by name.
        summed: The planes of the values, the flags and the mask. They reduce into `sums`.
        values: The values' planes. They reduce into `value_sums`, `minima` and `root_m2`.
        with_max: The values whose maximum the device finds. They reduce into `maxima`.
        valid_counts: Each row's number of valid tokens, if there are values.
        extras: The statistic, the plane and the output of each of the kernel's `extra_outputs`.
        outputs: All outputs together.
        is_reused: Whether a later call will overwrite them.
    """

    def __init__(self, layout: MemoryLayout, planes: Tensor, is_reused: bool = False) -> None:
        self.is_reused = is_reused
        self.slots = dict(zip(layout.planes, planes.unbind(), strict=True))
        for alias, name in layout.aliases.items():
            self.slots[alias] = self.slots[name]
        summed, values, with_max = len(layout.summed), len(layout.values), len(layout.with_max)
        self.summed, self.values = planes[:summed], planes[:values]
        self.with_max = planes[:with_max]

        self.outputs = planes.new_empty((len(layout.outputs), planes.shape[1], 1))
        sizes = [summed, values, values, with_max, len(layout.extra_outputs)]
        self.sums, self.root_m2, self.minima, self.maxima, _ = self.outputs.split_with_sizes(sizes)
        self.value_sums = self.sums[:values]
        self.valid_counts = layout.get(self.outputs, "sum", "valid" if values else "mask")
        self.extras = [
            (statistic, self.slots[name], layout.get(self.outputs, statistic, name))
            for statistic, name in layout.extra_outputs
        ]


class _WorkspaceCache(threading.local):
    """One block of CPU memory for each thread, as large as its largest chunk, and views of it.

    The CPU's allocator returns a large block to the system, and faults it in again on the next
    call. That can cost more than the arithmetic.
    """

    def __init__(self) -> None:
        self.block: Tensor | None = None
        self.workspaces: dict[tuple[MemoryLayout, torch.Size, torch.dtype], Workspace] = {}

    def get(self, layout: MemoryLayout, like: Tensor, dtype: torch.dtype) -> Workspace:
        shape = like.shape
        if (space := self.workspaces.get((layout, shape, dtype))) is None:
            count, stride = len(layout.planes), shape.numel() + _PLANE_PADDING
            size = count * stride * dtype.itemsize
            if self.block is None or size > len(self.block):
                self.workspaces.clear()
                self.block = like.new_empty(size, dtype=torch.uint8)
            elif len(self.workspaces) >= _MAX_CACHED_WORKSPACES:
                self.workspaces.clear()
            elements = self.block[:size].view(dtype)
            planes = elements.as_strided((count, *shape), (stride, shape[1], 1))
            space = self.workspaces[layout, shape, dtype] = Workspace(
                layout, planes, is_reused=True
            )
        return space


_cache = _WorkspaceCache()


def workspace(layout: MemoryLayout, like: Tensor, dtype: torch.dtype) -> Workspace:
    """Planes shaped like `like`. Use them in inference mode, until this thread's next call."""
    if like.is_cpu and type(like) is Tensor and like.numel():
        return _cache.get(layout, like, dtype)
    return Workspace(layout, like.new_empty((len(layout.planes), *like.shape), dtype=dtype))

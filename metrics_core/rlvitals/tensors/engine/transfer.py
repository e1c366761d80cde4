"""Carry small results from a device to whichever thread reads them."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class DeviceResult:
    """Tensors that nobody else holds. Only `to_host` waits for the device."""

    __slots__ = ("_items", "_ready")

    def __init__(self, *items: Tensor | NDArray[Any] | None) -> None:
        self._items = items
        # The reader's thread has a stream of its own, which does not wait for the producer's.
        self._ready = [
            torch.get_device_module(item.device).current_stream(item.device).record_event()
            for item in items
            if isinstance(item, Tensor) and _has_streams(item)
        ]

    @property
    def nbytes(self) -> int:
        return sum([item.nbytes for item in self._items if item is not None])

    def to_host(self) -> list[Any]:
        """Return the tensors as arrays, which may share memory with them: only read those."""
        for event in self._ready:
            event.synchronize()
        return [item.cpu().numpy() if isinstance(item, Tensor) else item for item in self._items]

    def __reduce__(self) -> tuple[type[DeviceResult], tuple[Any, ...]]:
        """Pickle as arrays, so that a process without the device can load it."""
        return DeviceResult, tuple(self.to_host())


def _has_streams(tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_meta:
        return False
    return hasattr(getattr(torch, tensor.device.type, None), "current_stream")

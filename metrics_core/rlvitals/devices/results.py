"""Carry results from a device to whichever thread reads them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rlvitals.devices.pinned import PinnedCopy, start_pinned_copy
from rlvitals.devices.placement import is_real_cuda

_TENSOR_BYTES = 550
"""Roughly what a tensor takes beside its elements, which in a small one are the lesser part."""
_CAPTURED = (
    "These values were measured or logged during the capture of a CUDA graph, when nothing is "
    "computed. Make those calls outside the graph."
)


class DeviceResult:
    """Tensors, arrays or None, which nobody may change until `start_copy` has been given them.

    Making one copies nothing, so that a compiler can trace it, and so that many can share a copy.
    Its tensors that are not on the host must be on one device.
    """

    __slots__ = ("_error", "_items", "_on_device", "_stream")

    def __init__(self, *items: Any) -> None:
        self._items: Sequence[Any] = items
        self._on_device = False
        self._stream: Any = None
        self._error: Exception | None = None
        for item in items:
            if not getattr(item, "is_cpu", True):
                self._on_device = True
                if is_real_cuda(item):
                    cuda = sys.modules["torch"].cuda
                    self._stream = cuda.current_stream(item.device)
                    if cuda.is_current_stream_capturing():
                        self._error = RuntimeError(_CAPTURED)
                break

    @property
    def nbytes(self) -> int:
        """The memory that it keeps alive, roughly."""
        return sum([_TENSOR_BYTES + item.nbytes for item in self._items if item is not None])

    def to_host(self) -> list[Any]:
        """Wait for the device, and return arrays. They may share memory: only read them."""
        if self._on_device:
            start_copy([self])
        if self._error:
            raise self._error.with_traceback(None)
        return [item.numpy() if hasattr(item, "numpy") else item for item in self._items]

    def __reduce__(self) -> tuple[type[DeviceResult], tuple[Any, ...]]:
        """Pickle as arrays, so that a process without the device can load it."""
        return DeviceResult, tuple(self.to_host())


class _PackedTensor(NamedTuple):
    """Stands for a tensor that is a part of a copy."""

    copy: PinnedCopy
    start: int
    nbytes: int
    dtype: str
    shape: tuple[int, ...]

    def numpy(self) -> Any:
        own = self.copy.read()[self.start : self.start + self.nbytes]
        return own.view(self.dtype).reshape(self.shape)


def start_copy(results: Iterable[DeviceResult]) -> None:
    """Send results to the host, and let go of their device's memory. Errors wait for `to_host`.

    From a CUDA GPU, all that one stream computed travels in one copy, which is not waited for.
    """
    waiting = [each for each in results if each._on_device]
    if not waiting:
        return
    if "torch._dynamo" in sys.modules:  # The caller may be compiled, and the copy must not be.
        sys.modules["torch"].compiler.disable(_copy_by_stream)(waiting)
    else:  # `disable` would import the compiler, which takes seconds.
        _copy_by_stream(waiting)


def _copy_by_stream(waiting: list[DeviceResult]) -> None:
    by_origin: dict[tuple[Any, Any], dict[DeviceResult, Sequence[Any]]] = {}
    for result in waiting:
        items = result._items  # Another thread may be replacing them.
        if tensors := _device_tensors(items):
            by_origin.setdefault((tensors[0].device, result._stream), {})[result] = items
    for (_, stream), group in by_origin.items():
        _copy_group(group, stream)


def _copy_group(group: dict[DeviceResult, Sequence[Any]], stream: Any) -> None:
    tensors = {id(each): each for items in group.values() for each in _device_tensors(items)}
    # The widest elements go first, so that every tensor is aligned among the packed bytes.
    ordered = sorted(tensors.values(), key=lambda each: -each.element_size())
    try:
        copies, failure = _copy_tensors(ordered, stream), None
    except Exception as error:
        # Its traceback would keep the device's memory alive.
        copies, failure = [None] * len(ordered), error.with_traceback(None)
    replacements = dict(zip(map(id, ordered), copies, strict=True))
    for result, items in group.items():
        result._error = result._error or failure
        result._items = [replacements.get(id(each), each) for each in items]
        result._on_device = False


def _device_tensors(items: Sequence[Any]) -> list[Any]:
    return [each for each in items if not getattr(each, "is_cpu", True)]


def _copy_tensors(tensors: list[Any], stream: Any) -> Sequence[Any]:
    """Each tensor's copy on the host, or its part of a copy that is under way."""
    if not is_real_cuda(tensors[0]):
        return [each.cpu() for each in tensors]
    torch = sys.modules["torch"]
    with torch.cuda.device(tensors[0].device), torch.inference_mode():
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(_CAPTURED)
        stream = stream or torch.cuda.current_stream()  # A compiled call could not note its own.
        with torch.cuda.stream(stream):
            parts = [_as_bytes(each) for each in tensors]
            copy = start_pinned_copy(torch.cat(parts) if len(parts) > 1 else parts[0], stream)
            if copy is None:
                return [each.cpu() for each in tensors]
    packed, start = [], 0
    for each in tensors:
        dtype = str(each.dtype).removeprefix("torch.")
        packed.append(_PackedTensor(copy, start, each.nbytes, dtype, tuple(each.shape)))
        start += each.nbytes
    return packed


def _as_bytes(tensor: Any) -> Any:
    # `flatten` would keep the stride of a single element, and `view` takes only a stride of 1.
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(sys.modules["torch"].uint8)


def in_numpy_dtype(tensor: Any) -> Any:
    """`tensor`, or a float32 copy if its dtype is a shorter float, such as bfloat16."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor

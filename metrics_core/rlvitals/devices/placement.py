"""Put a tensor from the host on a device, in a dtype that the device has."""

import sys
from typing import Any, TypeVar

_T = TypeVar("_T")
_HAVE_FLOAT64 = ("cpu", "cuda", "meta", "xpu")
"""Apple's MPS and Ascend's NPUs have none, and nor is an unknown device assumed to."""


def widest_float(device: Any) -> Any:
    """The dtype float64, or float32 on a device without it."""
    torch = sys.modules["torch"]
    return torch.float64 if device.type in _HAVE_FLOAT64 else torch.float32


def is_real_cuda(tensor: Any) -> bool:
    """Whether it has memory on a CUDA GPU, which a tensor that is only being traced has not."""
    is_compiling = sys.modules["torch"].compiler.is_compiling()
    return bool(tensor.is_cuda) and not is_compiling and not hasattr(tensor, "fake_mode")


def to_device(tensor: _T, device: Any) -> _T:
    """`tensor` on `device`. The caller may change the original at once, and CUDA is not waited for.

    From the host, float64 becomes float32 if that is the device's widest.
    """
    data: Any = tensor
    if data.device == device:
        return tensor
    torch = sys.modules["torch"]
    if data.is_cpu and data.dtype == torch.float64:
        data = data.to(widest_float(device))
    is_staged = data.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling()
    if is_staged:
        # CUDA may wait for the stream before it copies from ordinary memory. PyTorch does not
        # reuse this block until the copy is done, although it is freed as this function returns.
        data = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=True).copy_(data)
    moved: _T = data.to(device, non_blocking=is_staged)
    return moved

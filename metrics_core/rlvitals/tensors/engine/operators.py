"""The per-token arithmetic that kernels share.

Eagerly, masks and flags are floats, 0 or 1: on a CPU, `torch.where` and operators that give bools
cost as much as several arithmetic passes. An operator that overwrites its input is about twice as
fast as one that writes to memory outside the cache, so slots are reused wherever they can be.

Under `torch.compile` every slot is None, and masks and flags are bools.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rlvitals.catalog import LOG_RATIO_LIMIT
from rlvitals.tensors.engine.rows import Array

Slot = Tensor | None
Slots = Mapping[str, Slot]
"""Where a kernel writes each plane, with `out=`. None means a new tensor."""
Planes = dict[str, Tensor]


def precision(*inputs: Tensor) -> torch.dtype:
    """The dtype to compute in: float64 if any input has it, and otherwise float32."""
    return torch.float64 if torch.float64 in [each.dtype for each in inputs] else torch.float32


def operand(value: float, like: Tensor) -> Any:
    """A number in the form that costs an operator least.

    A CPU would convert a Python number each time, so it gets a cached tensor. A device passes the
    number to its kernel, and would need a launch to make a tensor.
    """
    if not is_dynamo_compiling() and like.is_cpu and type(like) is Tensor:
        return _cpu_constant(value, like.dtype)
    return value


def constant(value: float, like: Tensor) -> Tensor:
    """A 0-d tensor, for an operator that takes no number."""
    cheapest = operand(value, like)
    return cheapest if isinstance(cheapest, Tensor) else like.new_full((), value)


@lru_cache(maxsize=256)
def _cpu_constant(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


def flag(compare: Callable[..., Tensor], a: Tensor, b: float, out: Slot) -> Tensor:
    """A comparison with a number, such as `torch.gt`, as a flag."""
    if out is None:
        return compare(a, b)
    return compare(a, operand(b, a), out=out)


def finite(raw: Tensor, out: Slot, valid_out: Slot) -> tuple[Tensor, Tensor]:
    """Return `raw` with zero for NaN and ±∞, and a flag for where it was neither.

    Divide `raw` by a mask first: that makes the tokens outside it non-finite, whatever they held.
    """
    if out is None:  # The compiler does not vectorise the NaN test inside `nan_to_num`.
        valid = raw.abs() < math.inf
        return torch.where(valid, raw, 0.0), valid
    value = torch.nan_to_num(raw, 0.0, 0.0, 0.0, out=out)
    return value, torch.eq(raw, value, out=valid_out)


def zero_or_nan(value: Tensor, out: Slot) -> Tensor:
    """0 where `value` is finite, and elsewhere NaN, with which every comparison is false."""
    if out is None:  # A compiler may take `value - value` for 0.
        return torch.where(value.abs() < math.inf, 0.0, math.nan)
    return torch.sub(value, value, out=out)


def log_ratio(slots: Slots, mask: Tensor, logp: Tensor, other: Tensor) -> Planes:
    """Compute `x = logp - other`, clamped, and what every log-ratio needs.

    Returns:
        The planes `valid`, `unclamped`, `x`, `k2` and `k3`, which are zero where `valid` is, and
        `ratio`, which is 1 there. The slots `series` and `near_zero` are free again afterwards.
    """
    if slots["valid"] is None:
        raw = torch.where(mask, logp - other, math.nan)
    else:
        raw = torch.addcdiv(logp, other, mask, value=-1, out=slots["valid"])
    unclamped, valid = finite(raw, slots["unclamped"], slots["valid"])
    x = torch.clamp(unclamped, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT, out=slots["x"])
    if x.is_cpu:  # There `exp2` takes as little as half as long. On CUDA it would need NVRTC.
        ratio = torch.mul(x, operand(math.log2(math.e), x), out=slots["ratio"]).exp2_()
    else:
        ratio = torch.exp(x, out=slots["ratio"])
    k2 = torch.addcmul(constant(0.0, x), x, x, value=0.5, out=slots["k2"])
    k3 = _k3(slots, x, ratio, k2)
    return {"valid": valid, "unclamped": unclamped, "x": x, "ratio": ratio, "k2": k2, "k3": k3}


def host_k2(x: Array) -> Array:
    return x * x / 2


def host_k3(x: Array) -> Array:
    """`e^x - 1 - x` in NumPy, by its series near zero, where the terms cancel."""
    return np.where(np.abs(x) < 1e-4, host_k2(x) * (1 + x / 3 + x * x / 12), np.expm1(x) - x)


def _k3(slots: Slots, x: Tensor, ratio: Tensor, k2: Tensor) -> Tensor:
    """`e^x - 1 - x` cancels near zero, so there use `k2 (1 + (x + x²/4 + x³/20) / 3)`."""
    if x.dtype == torch.float64:
        direct, series_limit = torch.expm1(x, out=slots["k3"]), 1e-3
    else:  # `expm1` would cost as much as ten other passes.
        direct, series_limit = torch.sub(ratio, operand(1.0, x), out=slots["k3"]), 0.3
    direct.sub_(x)
    # The x² term also stands in for the missing x⁴/120, which cuts the worst error sixfold.
    series = torch.add(x, k2, alpha=0.5 + 0.83 * series_limit**2 / 60, out=slots["series"])
    series = torch.addcmul(series, k2, x, value=0.1, out=slots["series"])
    series = torch.addcmul(k2, k2, series, value=1 / 3, out=slots["series"])
    if slots["near_zero"] is None:  # Compiled, a choice is one instruction and `lerp` is ten.
        return torch.where(k2 < series_limit**2 / 2, series, direct)
    near_zero = flag(torch.lt, k2, series_limit**2 / 2, slots["near_zero"])
    return torch.lerp(direct, series, near_zero, out=slots["k3"])

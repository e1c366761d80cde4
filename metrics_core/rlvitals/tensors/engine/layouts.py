"""Take an argument in any layout as one dense tensor, and give a result in the same layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.placement import to_device
from rlvitals.dtensors import whole_tensor

Tokens = Tensor | Sequence[Tensor] | Sequence[float] | Sequence[Sequence[float]] | NDArray[Any]
"""Padded `[sequences, tokens]`, flat or packed `[tokens]`, a list of 1-D tensors, or jagged."""
Offsets = Tensor | Sequence[int] | NDArray[Any]

_LISTS = (list, tuple)  # Older versions of torch.compile can't trace `list | tuple`.


class Unpacked(NamedTuple):
    """An argument as one detached dense tensor, with its sequences' offsets if it was ragged."""

    name: str
    data: Tensor
    offsets: Tensor | None = None

    def is_dense(self) -> bool:
        """Whether it is not ragged. An empty list counts as both dense and ragged."""
        return self.offsets is None or self.offsets.shape[0] == 1


def unpack(name: str, value: Tokens | float | None) -> Unpacked:
    """Accept any layout. The result may share memory with `value`."""
    offsets = None
    if value is None:
        raise TypeError(f"{name} is None. Pass a tensor; a mask of ones counts every token.")
    if isinstance(value, Tensor) and not value.is_nested:
        data = whole_tensor(name, value)
    elif isinstance(value, Tensor) and value.layout == torch.jagged:
        jagged: Any = value.contiguous()
        data, offsets = jagged.values(), jagged.offsets()
    elif isinstance(value, Tensor):
        data, offsets = _join(name, value.unbind())
    elif isinstance(value, _LISTS) and not value:
        data, offsets = torch.zeros(0, device="cpu"), torch.tensor([0], device="cpu")
    elif isinstance(value, _LISTS) and _is_sized(value[0]):
        data, offsets = _join(name, on_one_device(name, value))
    elif isinstance(value, _LISTS) and any(isinstance(each, Tensor) for each in value):
        data = _stack(name, on_one_device(name, value))
    else:
        data = _tensor(name, value)
    if data.is_complex() or (offsets is not None and data.ndim != 1):
        raise ValueError(f"{name} must hold one real number per token. Select or reduce the rest.")
    return Unpacked(name, data.detach() if data.requires_grad else data, offsets)


def on_one_device(name: str, values: Iterable[Any]) -> list[Tensor]:
    """A list's items as tensors on one device. Numbers and None, which is NaN, join the rest."""
    tensors = [_tensor(name, each) for each in values]
    devices = [each.device for each in tensors if not each.is_cpu]
    return [to_device(each, devices[0]) for each in tensors] if devices else tensors


def repack(data: Tensor, like: Any) -> Tensor | list[Tensor]:
    """Undo `unpack`. A jagged result shares the offsets of `like`, so that the two combine."""
    if isinstance(like, Tensor) and not like.is_nested:
        return data
    if isinstance(like, Tensor) and like.layout == torch.jagged:
        return _jagged(data, like)
    if isinstance(like, Tensor):
        return torch.nested.as_nested_tensor(torch.split(data, list(map(len, like.unbind()))))
    if isinstance(like, _LISTS) and (not like or _is_sized(like[0])):
        return list(torch.split(data, list(map(len, like))))
    return data


def _jagged(data: Tensor, like: Any) -> Tensor:
    offsets, lengths = like.offsets(), like.lengths()
    if lengths is not None:  # A narrowed view, with gaps. Unpacking it read its lengths too.
        values = data.new_zeros(like.values().shape)
        for start, sequence in zip(
            offsets.tolist(), torch.split(data, lengths.tolist()), strict=False
        ):
            values[start : start + len(sequence)] = sequence
        data = values
    return torch.nested.nested_tensor_from_jagged(data, offsets, lengths)


def _is_sized(value: object) -> bool:
    return isinstance(value, _LISTS) or getattr(value, "ndim", 0) > 0


def _tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        return whole_tensor(name, value)
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biufO":
            raise TypeError
        return torch.from_numpy(array.astype(np.float64))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is a {type(value).__name__} that does not hold numbers. Pass a tensor, a "
            "list of 1-D tensors, or numbers."
        ) from None


def _stack(name: str, scalars: Sequence[Tensor]) -> Tensor:
    if any(each.ndim for each in scalars):
        raise ValueError(f"{name} mixes numbers and sequences. Pass a list of one or the other.")
    return torch.stack(list(scalars))


def _join(name: str, sequences: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    for index, each in enumerate(sequences):
        if each.ndim != 1:
            raise ValueError(
                f"{name}[{index}] has shape {tuple(each.shape)}. Pass one 1-D tensor per sequence."
            )
    offsets = [0, *accumulate([each.shape[0] for each in sequences])]
    return torch.cat(list(sequences)), torch.tensor(offsets, device="cpu")

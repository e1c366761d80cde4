"""Private copies of a caller's values, made without waiting for a device and read on the host."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlvitals.devices.placement import to_device, widest_float
from rlvitals.devices.results import DeviceResult, in_numpy_dtype
from rlvitals.dtensors import whole_tensor
from rlvitals.stats import is_per_sequence

_IMMUTABLE_TYPES = {str, int, float, bool, type(None)}
"""Types that need no copy."""


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


class ArrayCopy:
    """An array or tensor on the host that nobody else holds, or any tensor on a device.

    Attributes:
        results: For the latter, what `start_copy` must be given before the tensor can change.
    """

    def __init__(self, data: Any) -> None:
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.nbytes: int = data.nbytes
        self.results: list[DeviceResult] = []
        if isinstance(data, np.ndarray):
            self._array = data
        elif data.is_cpu:
            self._array = data.numpy()
        else:
            self.results.append(DeviceResult(data))

    @property
    def is_on_host(self) -> bool:
        return not self.results

    def read(self) -> NDArray[Any]:
        """The values, which must not be changed. This may wait for their device."""
        return np.asarray(self.results[0].to_host()[0] if self.results else self._array)

    def __reduce__(self) -> tuple[type[ArrayCopy], tuple[Any, ...]]:
        """Pickle as an array, so that a process without the device can load it."""
        return ArrayCopy, (self.read(),)


class SequencesCopy(NamedTuple):
    """An argument in any layout: dense, or flat with its sequences' offsets."""

    name: str
    data: ArrayCopy
    offsets: ArrayCopy | None = None

    def describe(self) -> str:
        if self.offsets is None:
            return f"shape {self.data.shape}"
        return f"{self.data.shape[0]} tokens in {self.offsets.shape[0] - 1} ragged sequences"


def copy_sequences(name: str, value: Any, dtype: str) -> SequencesCopy:
    """Copy numbers in any layout. NumPy and torch must both know the name `dtype`."""
    if value is None:
        raise TypeError(f"{name} is None. Pass a value for each token; a mask of ones counts all.")
    if is_tensor(value) and value.is_nested:
        if value.layout == sys.modules["torch"].jagged:
            value = value.contiguous()
            offsets = ArrayCopy(_converted(name, value.offsets(), "int64"))
            return _ragged(name, _converted(name, value.values(), dtype), offsets)
        value = value.unbind()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return SequencesCopy(name, ArrayCopy(_converted(name, value, dtype)))
    if value and not is_per_sequence(value[0]):
        return SequencesCopy(name, ArrayCopy(_numbers(name, value, dtype)))
    if not all(map(is_per_sequence, value)):
        raise ValueError(f"{name} mixes numbers and sequences. Pass a list of one or the other.")
    lengths = accumulate(map(len, value), initial=0)
    return _ragged(name, _joined(name, value, dtype), ArrayCopy(np.fromiter(lengths, np.int64)))


def _ragged(name: str, flat: Any, offsets: ArrayCopy) -> SequencesCopy:
    if flat.ndim != 1:
        raise ValueError(f"{name} must hold one number per token. Select or reduce the rest.")
    return SequencesCopy(name, ArrayCopy(flat), offsets)


def _converted(name: str, value: Any, dtype: str) -> Any:
    """`value` as `ArrayCopy` takes it: on the host, that is a contiguous copy."""
    if is_tensor(value):
        value = whole_tensor(name, value)
        wanted, contiguous = _torch_dtype(dtype, value), sys.modules["torch"].contiguous_format
        return value.detach().to(wanted, copy=value.is_cpu, memory_format=contiguous)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "biufO":
            with np.errstate(all="ignore"):
                return array.astype(dtype, order="C")
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"{name} is a {type(value).__name__} that does not hold one number at each place. "
        "Pass a tensor, an array, a list of numbers, or a list of those for each sequence."
    )


def _torch_dtype(name: str, like: Any) -> Any:
    return widest_float(like.device) if name == "float64" else getattr(sys.modules["torch"], name)


def _numbers(name: str, values: Sequence[Any], dtype: str) -> Any:
    if not any(map(is_tensor, values)):
        return _converted(name, values, dtype)
    return _joined(
        name, [each.reshape(-1) if is_tensor(each) else [each] for each in values], dtype
    )


def _joined(name: str, parts: Sequence[Any], dtype: str) -> Any:
    """Concatenate, on the device of any part that is not on the host."""
    tensors = [each for each in parts if is_tensor(each)]
    if len(tensors) < len(parts) or not parts:
        parts = [each if is_tensor(each) else _converted(name, each, dtype) for each in parts]
    for index, each in enumerate(parts):
        if each.ndim != 1:
            raise ValueError(
                f"{name}[{index}] has shape {tuple(each.shape)}. Pass one number per token."
            )
    if not tensors:
        return np.concatenate([np.zeros(0, dtype), *parts])
    torch = sys.modules["torch"]
    devices = {each.device for each in tensors}
    if len(tensors) < len(parts) or len(devices) > 1:
        device = max(devices, key=lambda each: each.type != "cpu")
        copies = [each if is_tensor(each) else torch.from_numpy(each) for each in parts]
        parts = [to_device(_converted(name, each, dtype), device) for each in copies]
    return torch.cat([each.detach() for each in parts]).to(_torch_dtype(dtype, parts[0]))


class ColumnCopy:
    """One value of any kind for each sequence, such as its label or its group's id.

    Attributes:
        copies: The arrays among them.
    """

    def __init__(self, name: str, values: Any, sequences: int) -> None:
        self._items: ArrayCopy | list[Any]
        self._repeats = 1
        self.copies: list[ArrayCopy] = []
        if not is_per_sequence(values):
            values, self._repeats = [values], sequences
        if is_tensor(values) and not values.is_nested:
            self._items = whole = _copy_item(values)
            self.copies, self.nbytes = [whole], whole.nbytes
            found = len(values)
        else:
            self._items = items = _items(values)
            if _IMMUTABLE_TYPES.issuperset(map(type, items)):
                self.nbytes = sum(map(sys.getsizeof, items))
            else:
                items[:] = map(_copy_item, items)
                self.copies = [each for each in items if isinstance(each, ArrayCopy)]
                self.nbytes = sum(map(_item_bytes, items))
            found = len(items) * self._repeats
        if found != sequences:
            raise ValueError(
                f"{name} has {found} values but there are {sequences} sequences. Give one for "
                "each sequence, and repeat a prompt's value for each of its responses."
            )

    def read(self) -> list[Any]:
        """Python's own values. An item that was an array of several numbers is a list."""
        if isinstance(self._items, ArrayCopy):
            return [_from_array(row) for row in self._items.read()]
        return self._repeats * [
            _from_array(each.read()) if isinstance(each, ArrayCopy) else each
            for each in self._items
        ]


def _items(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return list(values.tolist())
    return list(values.unbind() if is_tensor(values) else values)


def _item_bytes(item: Any) -> int:
    """Roughly the memory of a copied item, such as a prompt's text, messages or token ids."""
    if isinstance(item, ArrayCopy):
        return item.nbytes
    if isinstance(item, list) and item and isinstance(item[0], dict):
        return sum([sys.getsizeof(message.get("content")) for message in item])
    return sys.getsizeof(item)


def _from_array(array: Any) -> Any:
    return array.item() if array.size == 1 else array.tolist()


def _copy_item(item: Any) -> Any:
    if isinstance(item, str):
        return item
    if is_tensor(item):
        item = in_numpy_dtype(item.detach())
        return ArrayCopy(item.clone() if item.is_cpu else item)
    if isinstance(item, np.ndarray | np.generic):
        return ArrayCopy(np.array(item))
    if isinstance(item, list) and item and isinstance(item[0], Mapping):
        return [dict(message) for message in item]
    return item.copy() if isinstance(item, list | dict) else item

"""Values from the training loop, taken in two stages so that logging does not wait for a GPU.

`snapshot` makes a cheap private copy on the training thread, and starts what is on a device on its
way to the host. `to_python` turns that copy into Python's own types on the reporter's thread.

Neither torch nor NumPy is imported: a caller who holds their values has loaded them already.
"""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import astuple

from rlvitals import wire
from rlvitals.devices.results import DeviceResult, in_numpy_dtype, start_copy
from rlvitals.dtensors import whole_tensor
from rlvitals.stats import Stats, device_results, nbytes
from rlvitals.summary import Summary

IMMUTABLE = {float, int, bool, str, type(None)}
"""Types that need no copy. Each of NumPy's scalar types is added when it is first seen."""

# Roughly what one metric costs in memory, as a number and as a dict.
_NUMBER_BYTES, _OBJECT_BYTES = 64, 320

_MAX_DEPTH = 5
"""Mappings nest this deep in the push format: stats, a statistic, `by`, a label, a value."""


class _Unusable(NamedTuple):
    """Stands for a value that can't be logged. `to_python` raises its problem later."""

    problem: str


def snapshot_stats(stats: Any) -> tuple[Any, int]:
    """Copy what `log` was given, and say roughly how many bytes the copy keeps alive."""
    if isinstance(stats, Stats):
        start_copy(device_results(stats))
        return stats, nbytes(stats)
    if type(stats) is dict:
        # The two common shapes, a dict of numbers and a dict of flat dicts, are checked and copied
        # without a loop in Python, because the training thread pays for this.
        values = stats.values()
        kinds = set(map(type, values))
        if kinds <= IMMUTABLE:
            return stats.copy(), _NUMBER_BYTES * len(stats)
        if kinds == {dict} and IMMUTABLE.issuperset(
            map(type, chain.from_iterable(map(dict.values, values)))
        ):
            copies = map(dict.copy, values)
            return dict(zip(stats, copies, strict=False)), _OBJECT_BYTES * len(stats)
    copy = snapshot(stats)
    return copy, _OBJECT_BYTES * len(copy) if type(copy) is dict else 0


def snapshot(value: Any) -> Any:
    """Copy `value` so that the caller may change it, without waiting for CUDA or raising."""
    if type(value) in IMMUTABLE:
        return value
    results: list[DeviceResult] = []
    copy = _snapshot(value, 0, results)
    if results:
        start_copy(results)
    return copy


def _snapshot(value: Any, depth: int, results: list[DeviceResult]) -> Any:
    """A tensor on a device is added to `results`, and is not private until they are copied."""
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    try:
        if isinstance(value, Summary):
            return _snapshot_summary(value, depth, results)
        if kind is not dict and not isinstance(value, Mapping):
            return _snapshot_scalar(value, results)
        if kind is dict and IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        if depth >= _MAX_DEPTH:
            return _Unusable("it is nested too deeply.")
        return {key: _snapshot(item, depth + 1, results) for key, item in value.items()}
    except Exception as error:
        return _Unusable(f"it could not be copied ({error}).")


def _snapshot_summary(summary: Summary, depth: int, results: list[DeviceResult]) -> Summary:
    """It is frozen, but its slices are dicts, and one that was built by hand may hold tensors."""
    fields = astuple(summary)
    if IMMUTABLE.issuperset(map(type, fields)):
        return summary
    return Summary(*[_snapshot(each, depth + 1, results) for each in fields])


def _snapshot_scalar(value: Any, results: list[DeviceResult]) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return _snapshot_tensor(value, results) if value.numel() == 1 else _not_scalar(value)
    if numpy and isinstance(value, numpy.number | numpy.bool_):
        IMMUTABLE.add(type(value))
        return value
    if numpy and isinstance(value, numpy.ndarray):
        return value.item() if value.size == 1 else _not_scalar(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return _Unusable(f"it is a {type(value).__name__}. Log a number, or a dict with sum and count.")


def _snapshot_tensor(tensor: Any, results: list[DeviceResult]) -> Any:
    try:
        tensor = whole_tensor("it", tensor.detach())
    except TypeError as error:
        return _Unusable(str(error))
    if tensor.is_cpu:
        return tensor.clone()
    results.append(DeviceResult(in_numpy_dtype(tensor)))
    return results[-1]


def _not_scalar(array: Any) -> _Unusable:
    return _Unusable(f"it has shape {tuple(array.shape)}. Use rlvitals.measure for many values.")


def to_python(value: Any) -> Any:
    """Turn a snapshot into Python's own types. This may wait for a device, and may raise."""
    if isinstance(value, _Unusable):
        raise ValueError(value.problem)
    if isinstance(value, DeviceResult):
        return value.to_host()[0].item()
    if isinstance(value, dict):
        return {key: to_python(item) for key, item in value.items()}
    if isinstance(value, Summary):
        return Summary(*map(to_python, astuple(value)))
    return value.item() if hasattr(value, "item") else value


def whole_number(what: str, value: Any) -> int:
    """Accept 7, 7.0 and their NumPy and tensor forms."""
    value = to_python(value)
    if type(value) in (int, float) and 0 <= value <= wire.MAX_INTEGER and value == int(value):
        return int(value)
    raise ValueError(f"{what} is {value!r:.60}. Give a whole number from 0 to 2^53.")


def check_name(what: str, name: Any, longest: int = wire.MAX_NAME_LENGTH) -> str:
    """Return `name` if the sidecar would accept it. `what` names it in the ValueError."""
    if not isinstance(name, str) or not 0 < len(name) <= longest:
        raise ValueError(f"{what} is {name!r:.60}. Give a string of 1 to {longest} characters.")
    if "\0" in name:
        raise ValueError(f"{what} is {name!r:.60}. Remove the NUL character.")
    try:
        return name.encode().decode()  # Also makes a plain `str` of a subclass.
    except UnicodeError:
        raise ValueError(f"{what} is {name!r:.60}. Give valid Unicode text.") from None

"""Turn the caller's group ids into indices that a device can add up by."""

from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlvitals.devices.placement import to_device
from rlvitals.dtensors import whole_tensor
from rlvitals.tensors.engine.segments import segment_maxima, segment_sums

Groups = Tensor | Sequence[Any] | NDArray[Any]
"""One id per sequence: any integers or strings, in any order."""

_CURES = {
    "groups": "Give each sequence its prompt's id, as an integer or a string.",
    "episodes": "Give each row its episode's id, as an integer or a string.",
}


def group_index(
    groups: Groups, sequences: int, device: torch.device, name: str = "groups"
) -> Tensor:
    """Return `[sequences]` int64 on `device`: equal for equal ids, and below `sequences`.

    Some indices stay unused, because counting the groups would wait for the device.
    """
    groups = whole_tensor(name, groups)
    if isinstance(groups, (Tensor, np.ndarray)):  # Older compilers can't trace a union of types.
        if groups.shape not in ((sequences,), (sequences, 1)):
            raise _size_error(name, f"shape {tuple(groups.shape)}", sequences)
        groups = groups.reshape(sequences)
    if isinstance(groups, Tensor):
        index = _of_tensor(name, groups)
    else:
        index = _of_values(
            name, groups.tolist() if isinstance(groups, np.ndarray) else groups, sequences
        )
    return to_device(index, device)


def group_sums(values: Tensor, index: Tensor) -> Tensor:
    """For each sequence, the sum over its group. `values` is `[sequences, ...]`."""
    return segment_sums(values, index, index.shape[0])[index]


def group_maxima(values: Tensor, index: Tensor) -> Tensor:
    """For each sequence, the maximum over its group, ignoring NaN. `values` is `[sequences]`."""
    return segment_maxima(values, index, index.shape[0])[index]


def _of_tensor(name: str, ids: Tensor) -> Tensor:
    if ids.numel() and (ids.is_floating_point() or ids.is_complex()):
        raise TypeError(
            f"{name} is {ids.dtype}, in which large ids round to one another. {_CURES[name]}"
        )
    ids = ids.to(torch.int64).contiguous()
    return torch.searchsorted(ids.sort().values, ids)


def _of_values(name: str, groups: Iterable[Any], sequences: int) -> Tensor:
    if not isinstance(groups, Iterable) or isinstance(groups, str | bytes | Mapping | Set):
        raise TypeError(f"{name} is a {type(groups).__name__}, not a list of ids. {_CURES[name]}")
    ids = list(groups)
    if len(ids) != sequences:
        raise _size_error(name, f"{len(ids)} ids", sequences)
    if ids and all(isinstance(each, Tensor) and not each.ndim for each in ids):
        return _of_tensor(name, torch.stack([whole_tensor(name, each) for each in ids]))
    for position, each in enumerate(ids):
        if not isinstance(each, int | str | bytes | Integral):
            raise TypeError(f"{name}[{position}] is {each!r:.80}. {_CURES[name]}")
    seen: dict[Any, int] = {}
    index = [seen.setdefault(each, len(seen)) for each in ids]
    return torch.tensor(index, dtype=torch.int64, device="cpu")


def _size_error(name: str, found: str, sequences: int) -> ValueError:
    return ValueError(f"{name} has {found} but there are {sequences} sequences. {_CURES[name]}")

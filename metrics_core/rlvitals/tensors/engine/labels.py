"""The caller's labels and ids for the sequences of one micro-batch."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.devices.results import DeviceResult, in_numpy_dtype
from rlvitals.dtensors import whole_tensor
from rlvitals.stats import is_per_sequence
from rlvitals.tensors.engine.layouts import on_one_device
from rlvitals.tensors.engine.rows import Partition

_RESERVED = ("", "rank", LENGTH_LABEL)
_PLAIN_TYPES = {str, int, type(None)}
"""Two values of these types have the same text if they are equal, unlike 1 and True."""
_OBJECT_BYTES = 400
"""Roughly what a `Labels` or a `SequenceLabel` takes, apart from the values."""


class SequenceLabel:
    """A private copy of one value per sequence. A tensor stays on its device until it is read."""

    def __init__(self, name: str, values: Any, sequences: int) -> None:
        if isinstance(values, Tensor):
            values = whole_tensor(name, values)
            items = [values if values.ndim else values.expand(sequences)]
        elif is_per_sequence(values):
            items = values.ravel().tolist() if isinstance(values, np.ndarray) else [*values]
        else:
            items = [values] * sequences
        self._values, size = items, len(items)
        self.results: list[DeviceResult] = []
        if not _PLAIN_TYPES.issuperset(map(type, items)):
            self._values, size = _copy_tensors(name, items)
            self.results = [each for each in self._values if type(each) is DeviceResult]
        if size != sequences:
            raise ValueError(
                f"{name} has {size} values but these statistics have {sequences} sequences. Give "
                "one value per sequence, and label each micro-batch before adding it to others. "
                "Without a mask, `measure` takes a value's first dimension for its sequences."
            )

    @property
    def nbytes(self) -> int:
        """Values count in full although the caller may share them, because it may let them go."""
        distinct = {id(each): each for each in self._values}.values()
        tensors = sum([each.nbytes for each in self.results])
        return _OBJECT_BYTES + sum(map(sys.getsizeof, (self._values, *distinct))) + tensors

    def read(self) -> list[Any]:
        if not self.results:
            return self._values
        runs = [e.to_host()[0].tolist() if type(e) is DeviceResult else [e] for e in self._values]
        return [value for run in runs for value in run]


def _copy_tensors(name: str, items: list[Any]) -> tuple[list[Any], int]:
    """Put one `DeviceResult` in place of each run of tensors. Also count the values."""
    copied: list[Any] = []
    size = 0
    for are_tensors, run in groupby(items, lambda item: isinstance(item, Tensor)):
        adjacent = list(run)
        if are_tensors:
            flat = torch.cat([each.detach().flatten() for each in on_one_device(name, adjacent)])
            copied.append(DeviceResult(in_numpy_dtype(flat)))
        else:
            copied += adjacent
        size += flat.numel() if are_tensors else len(adjacent)
    return copied, size


class Labels:
    """Slice labels and sample ids, for every sequence of a micro-batch."""

    def __init__(self, slices: Mapping[str, Any], ids: Any, sequences: int) -> None:
        for name in slices:
            if not isinstance(name, str) or wire.safe_label(name) != name or name in _RESERVED:
                raise ValueError(
                    f"{name!r:.80} can't name a slice. Use a string of 1 to {wire.MAX_NAME_LENGTH} "
                    f"characters, other than rank and {LENGTH_LABEL}."
                )
        self.slices = {
            name: SequenceLabel(f"The slice {name!r}", values, sequences)
            for name, values in slices.items()
        }
        self.ids = None if ids is None else SequenceLabel("ids", ids, sequences)
        self.results = [result for each in self.slices.values() for result in each.results]
        self.results += self.ids.results if self.ids else []

    @property
    def kind(self) -> Hashable:
        return frozenset(self.slices), self.ids is None

    @property
    def nbytes(self) -> int:
        ids = self.ids.nbytes if self.ids else 0
        return _OBJECT_BYTES + ids + sum([each.nbytes for each in self.slices.values()])


def read_slices(labels: Sequence[Labels]) -> dict[str, Partition]:
    """Each label over the sequences of all these micro-batches, whose labels are of one kind."""
    return {
        name: _partition([value for each in labels for value in each.slices[name].read()])
        for name in (labels[0].slices if labels else ())
    }


def read_ids(labels: Sequence[Labels]) -> list[Any]:
    """The ids of all these micro-batches as they were given, if they have any."""
    return [value for each in labels if each.ids for value in each.ids.read()]


def _partition(values: list[Any]) -> Partition:
    """Make each distinct value's text only once."""
    if not _PLAIN_TYPES.issuperset(map(type, values)):
        values = list(map(wire.safe_label, values))
    texts: dict[str, int] = {}
    code = {v: texts.setdefault(wire.safe_label(v), len(texts)) for v in dict.fromkeys(values)}
    return Partition(np.fromiter(map(code.get, values), np.intp, len(values)), list(texts))

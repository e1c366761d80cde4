"""The caller's labels and ids for the sequences of one micro-batch."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.devices.results import DeviceResult
from rlvitals.dtensors import whole_tensor
from rlvitals.stats import is_per_sequence
from rlvitals.tensors.engine.layouts import on_one_device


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
        self._values: list[Any] = []
        self.results: list[DeviceResult] = []
        size = 0
        for are_tensors, run in groupby(items, lambda item: isinstance(item, Tensor)):
            adjacent = list(run)
            if are_tensors:
                flat = torch.cat(
                    [each.detach().flatten() for each in on_one_device(name, adjacent)]
                )
                # NumPy has no bfloat16.
                result = DeviceResult(flat.float() if flat.dtype == torch.bfloat16 else flat)
                self._values.append(result)
                self.results.append(result)
            else:
                self._values += adjacent
            size += flat.numel() if are_tensors else len(adjacent)
        if size != sequences:
            raise ValueError(
                f"{name} has {size} values but these statistics have {sequences} sequences. Give "
                "one value per sequence, and label each micro-batch before adding it to others. "
                "Without a mask, `measure` takes a value's first dimension for its sequences."
            )

    def texts(self) -> list[str]:
        runs = [
            each.to_host()[0] if isinstance(each, DeviceResult) else [each] for each in self._values
        ]
        return [wire.safe_label(value) for run in runs for value in run]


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


_RESERVED = ("", "rank", LENGTH_LABEL)

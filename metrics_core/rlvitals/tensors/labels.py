"""The caller's labels and ids for the sequences of one micro-batch."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals import wire
from rlvitals.detail import LENGTH_LABEL
from rlvitals.summary import UNLABELLED
from rlvitals.tensors.parcel import Parcel


class PerSequence:
    """A private copy of one value per sequence. A tensor stays on its device until it is read."""

    def __init__(self, name: str, values: Any, sequences: int) -> None:
        self._values: Parcel | list[Any]
        if isinstance(values, list | tuple) and any(isinstance(each, Tensor) for each in values):
            values = torch.cat([torch.as_tensor(each).flatten() for each in values])
        if isinstance(values, Tensor):
            flat = values.detach().flatten() if values.ndim else values.detach().expand(sequences)
            dtype = torch.float32 if flat.dtype == torch.bfloat16 else flat.dtype  # Not in NumPy.
            size, self._values = flat.numel(), Parcel(flat.to(dtype, copy=True))
        elif isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
            self._values = values.ravel().tolist() if isinstance(values, np.ndarray) else [*values]
            size = len(self._values)
        else:
            size, self._values = sequences, [values] * sequences
        if size != sequences:
            raise ValueError(
                f"{name} has {size} values but these statistics have {sequences} sequences. Give "
                "one value per sequence, and label each micro-batch before adding it to others."
            )

    def texts(self) -> list[str]:
        values = self._values
        return list(map(_text, values.open()[0] if isinstance(values, Parcel) else values))


class Labels:
    """Slice labels and sample ids, for every sequence of a micro-batch."""

    def __init__(self, slices: Mapping[str, Any], ids: Any, sequences: int) -> None:
        if not isinstance(slices, Mapping):
            raise TypeError('Give slices by name, as in label({"task": ["math", "code"]}).')
        for name in slices:
            if not isinstance(name, str) or _text(name) != name or name in _RESERVED:
                raise ValueError(
                    f"{name!r:.80} can't name a slice. Use a string of 1 to {wire.MAX_NAME_LENGTH} "
                    f"characters, other than rank and {LENGTH_LABEL}."
                )
        self.slices = {
            name: PerSequence(f"The slice {name!r}", values, sequences)
            for name, values in slices.items()
        }
        self.ids = None if ids is None else PerSequence("ids", ids, sequences)


_RESERVED = ("", "rank", LENGTH_LABEL)


def _text(value: Any) -> str:
    """Text that the sidecar will take, so that one odd label never costs a whole record."""
    if value is None:
        return UNLABELLED
    text = wire.label_text(value.item() if hasattr(value, "item") else value)
    return text.replace("\0", "").encode(errors="replace").decode()[: wire.MAX_NAME_LENGTH]

"""Metrics that the caller has computed already, and that only need summarising."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from rlvitals.devices.placement import widest_float
from rlvitals.devices.results import DeviceResult
from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.measurements import (
    TensorMeasurement,
    batch_numbers,
    joined,
    joined_flags,
)
from rlvitals.tensors.engine.operators import Planes, Slots, finite
from rlvitals.tensors.engine.rows import RowSummaries, SequenceTable, singles


def as_given(name: str) -> Kernel:
    """The kernel that summarises its one input, a value per token, as the metric `name`.

    It is cached, and so is its workspace, except under `torch.compile`, which can't trace a cache.
    """
    return _kernel(name) if torch.compiler.is_compiling() else _cached_kernel(name)


def _kernel(name: str) -> Kernel:
    metrics = partial(_named, name)
    return Kernel(_source(name), _as_given, metrics, values=("value",), flags=("valid",))


_cached_kernel = lru_cache(maxsize=256)(_kernel)


class Observations(TensorMeasurement):
    """A copy of a few values, which the host summarises.

    Args:
        sequences: Their number if each belongs to a sequence, or None for a single number.
        counted: Non-zero for the values that count. Without it, all do.
    """

    def __init__(
        self, name: str, values: Tensor, sequences: int | None, counted: Tensor | None = None
    ) -> None:
        copy = values.to(widest_float(values.device), copy=True)
        super().__init__(_source(name), sequences, DeviceResult(copy, counted))
        self._name = name

    def read_together(
        self, alike: Sequence[Observations], labels: Sequence[Labels] = ()
    ) -> Readings:
        values, counted = zip(*[each._result.to_host() for each in alike], strict=True)
        rows = singles(joined(values), joined_flags(counted, values))
        return to_readings({self._name: rows}, batch_numbers(alike), labels)


def _source(name: str) -> str:
    return f"measure({{{name!r}: ...}})"


def _as_given(slots: Slots, mask: Tensor, raw: Tensor) -> Planes:
    raw = torch.div(raw, mask, out=slots["valid"])
    value, valid = finite(raw, slots["value"], slots["valid"])
    return {"value": value, "valid": valid}


def _named(name: str, table: SequenceTable) -> dict[str, RowSummaries]:
    return {name: table.values["value"]}

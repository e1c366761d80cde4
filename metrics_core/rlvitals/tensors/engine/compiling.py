"""Compile the kernels, if `RLVITALS_COMPILE=1`. The rest of a call stays eager."""

import os
import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

# By default the compiler stores planes that are read often. One loop that stores none is faster.
_OPTIONS: dict[str, Any] = {
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "max_fusion_size": 1000,
    "cpp.max_horizontal_fusion_size": 1000,
}


def enabled() -> bool:
    return os.environ.get("RLVITALS_COMPILE") == "1"


class CompiledFunction:
    """A function compiled for any shape. If that fails it warns once, and returns None."""

    def __init__(self, function: Any) -> None:
        # Torch limits the graphs of one code object, so each kernel gets a copy of its own.
        self._source = FunctionType(function.__code__.replace(), function.__globals__)
        self._function: Callable[..., Tensor] | None = None
        self._failed = False

    def __call__(self, *arguments: Any) -> Tensor | None:
        if self._failed:
            return None
        try:
            if self._function is None:
                self._function = torch.compile(
                    self._source, dynamic=True, fullgraph=True, options=_OPTIONS
                )
            # Otherwise a first batch that is square would give a graph for square batches.
            with import_module("torch.fx.experimental._config").patch(use_duck_shape=False):
                return self._function(*arguments)
        except Exception as error:  # Such as a missing C++ compiler, which must not end a run.
            self._failed = True
            warnings.warn(
                f"RLVITALS_COMPILE=1, but a kernel did not compile and runs eagerly: {error}",
                stacklevel=2,
            )
            return None


@lru_cache(maxsize=64)
def compiled(function: Callable[..., Tensor], key: Hashable) -> CompiledFunction:
    """One compiled copy of `function` for each `key`."""
    return CompiledFunction(function)

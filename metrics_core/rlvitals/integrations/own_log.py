"""The scalars that a trainer logs itself, which are passed on beside our pooled metrics."""

from collections.abc import Mapping
from typing import Any


def own_scalars(prefix: str, logged: Mapping[str, Any]) -> dict[str, Any]:
    """The single numbers in `logged`, under the trainer's prefix so that they never join ours."""
    return {f"{prefix}/{name}": value for name, value in logged.items() if _is_scalar(value)}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))

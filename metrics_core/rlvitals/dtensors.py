"""Read a DTensor without a collective, which would hang unless every rank made the same call."""

from typing import Any, TypeVar

_T = TypeVar("_T")


def whole_tensor(name: str, tensor: _T) -> _T:
    """A DTensor's value as a plain tensor, still in its graph. Anything else is returned as it is.

    Raises:
        TypeError: This rank holds only a shard of the value, or a term of it.
    """
    # Importing DTensor to test for it would load all of torch.distributed.
    if not hasattr(tensor, "placements"):
        return tensor
    distributed: Any = tensor
    for placement, ranks in zip(distributed.placements, distributed.device_mesh.shape, strict=True):
        if ranks > 1 and not placement.is_replicate():
            raise TypeError(
                f"{name} is a DTensor of which this rank holds only a part ({placement!r}). Call "
                ".full_tensor() on every rank, and pass the result."
            )
    local: _T = distributed.to_local()
    return local

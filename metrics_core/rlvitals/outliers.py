"""The sequences on which the sampler and the trainer disagree most."""

from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

WORST_KEPT = 5

_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Finite = Annotated[float, Meta(ge=0, le=1e308)]


class Outlier(msgspec.Struct, gc=False):
    """One of the sequences on which the sampler and the trainer disagree most.

    Attributes:
        id: The caller's own id for the sample.
        k3: Its mean over the finite tokens.
        rejected: Its rejected tokens, if that is known.
        rank: The sidecar fills this in.
    """

    id: Annotated[str, Meta(max_length=256)]
    k3: _Finite
    tokens: _Count
    nonfinite: _Count = 0
    rejected: _Count | None = None
    rank: _Count = 0


def worst_of(outliers: Iterable[Outlier]) -> list[Outlier]:
    """The worst few, each id once: those with non-finite tokens, then by k3."""
    chosen: dict[tuple[int, str], Outlier] = {}
    for each in sorted(outliers, key=lambda o: (not o.nonfinite, -o.k3, o.rank, o.id, -o.tokens)):
        chosen.setdefault((each.rank, each.id), each)
    return list(chosen.values())[:WORST_KEPT]

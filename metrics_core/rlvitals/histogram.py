"""A mergeable histogram of a rejection criterion's scores."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import msgspec
from msgspec import Meta

BINS_PER_OCTAVE = 8
"""Each octave is cut into equal bins, so a float's top bits are its bin. Bin 0 starts at 1."""
LOWEST_BIN = -40 * BINS_PER_OCTAVE
"""It holds every smaller score too, down to 0."""
HIGHEST_BIN = 48 * BINS_PER_OCTAVE
"""It holds the infinite scores, which every threshold rejects. No finite score gets this high."""

_Count = Annotated[int, Meta(ge=0, le=2**53)]
_Finite = Annotated[float, Meta(ge=0, le=1e308)]


def bin_start(index: int) -> float:
    """The lowest score in a bin."""
    if index <= LOWEST_BIN or index >= HIGHEST_BIN:
        return 0.0 if index <= LOWEST_BIN else math.inf
    octave, part = divmod(index, BINS_PER_OCTAVE)
    return math.ldexp(1 + part / BINS_PER_OCTAVE, octave)


class Histogram(msgspec.Struct, omit_defaults=True):
    """One criterion's scores, in the bins that are not empty.

    Attributes:
        bins: Their indices, ascending.
        tokens: The tokens whose own score, or whose sequence's or group's, is in each bin.
        sequences: The sequences whose highest score is in each bin.
        lower: The bound in force, or None if there is none or it varied. `upper` likewise.
    """

    bins: list[Annotated[int, Meta(ge=LOWEST_BIN, le=HIGHEST_BIN)]]
    tokens: list[_Count]
    sequences: list[_Count]
    lower: _Finite | None = None
    upper: _Finite | None = None

    def __post_init__(self) -> None:
        if not len(self.bins) == len(self.tokens) == len(self.sequences):
            raise ValueError("`bins`, `tokens` and `sequences` must be equally long")
        if any(a >= b for a, b in pairwise(self.bins)):
            raise ValueError("`bins` must ascend")


def merge_histograms(parts: Sequence[Histogram]) -> Histogram:
    """Add up the bins. The bounds are kept only if all parts agree on them."""
    tokens: Counter[int] = Counter()
    sequences: Counter[int] = Counter()
    for part in parts:
        tokens.update(dict(zip(part.bins, part.tokens, strict=True)))
        sequences.update(dict(zip(part.bins, part.sequences, strict=True)))
    bins = sorted(tokens)
    bounds = {(part.lower, part.upper) for part in parts}
    lower, upper = bounds.pop() if len(bounds) == 1 else (None, None)
    return Histogram(bins, [tokens[b] for b in bins], [sequences[b] for b in bins], lower, upper)

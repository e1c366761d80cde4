"""Which responses end in a loop.

A response loops if, among the last `n` of its 8-grams, at most a third are distinct, for some `n`
from 32 to 2,048. So the shortest loop has 39 tokens, and the longest period is about 680. Only
counted tokens are read, so a tool that gives the same output again is not the policy's loop.
"""

import numpy as np
from numpy.typing import NDArray

NGRAM = 8
FEWEST_NGRAMS, MOST_NGRAMS = 32, 2048
REPEATS = 3

_PLACE_BITS = np.uint64(MOST_NGRAMS - 1)
_CELLS_PER_CHUNK = 2**18
_MULTIPLIERS = {1: 0x9E3779B97F4A7C15, 2: 0xC2B2AE3D27D4EB4F, 4: 0xD6E8FEB86659FD93}
"""Odd constants by which a hash of that many tokens is doubled in length."""


def ends_in_loop(tokens: NDArray[np.int32], counts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each sequence, whether it loops.

    It works on many sequences at once, because each NumPy call has to win the interpreter's lock
    back from the training thread.

    Args:
        tokens: The counted tokens of all sequences, end to end.
        counts: How many of them each sequence has.
    """
    loops = np.zeros(len(counts), bool)
    ends, ngrams = counts.cumsum(), np.minimum(counts - NGRAM + 1, MOST_NGRAMS)
    longest_first = np.argsort(-ngrams)[: np.count_nonzero(ngrams >= FEWEST_NGRAMS)]
    start = 0
    while start < len(longest_first):
        rows = longest_first[start : start + _CELLS_PER_CHUNK // ngrams[longest_first[start]]]
        loops[rows] = _loops(tokens, ends[rows], ngrams[rows])
        start += len(rows)
    return loops


def _loops(
    tokens: NDArray[np.int32], ends: NDArray[np.int64], ngrams: NDArray[np.int64]
) -> NDArray[np.bool_]:
    width = int(ngrams.max())
    # Each row runs backwards from its end. What lies before its start is ignored below.
    places = ends[:, None] - np.arange(1, width + NGRAM)
    hashes = tokens.take(places, mode="clip").astype(np.uint64)
    for length, multiplier in _MULTIPLIERS.items():
        hashes = (hashes[:, :-length] * np.uint64(multiplier)) + hashes[:, length:]
    # With its place in the low bits, one sort puts each n-gram's first occurrence first.
    hashes *= np.uint64(MOST_NGRAMS)
    hashes |= np.arange(width, dtype=np.uint64)
    hashes.sort(axis=1)
    rows, columns = np.nonzero((hashes[:, 1:] ^ hashes[:, :-1]) <= _PLACE_BITS)
    is_new = np.ones(hashes.shape, bool)
    is_new[rows, hashes[rows, columns + 1] & _PLACE_BITS] = False
    seen = np.arange(1, width + 1, dtype=np.int16)
    is_loop = (is_new.cumsum(axis=1, dtype=np.int16) <= seen // REPEATS) & (seen <= ngrams[:, None])
    return np.asarray(is_loop[:, FEWEST_NGRAMS - 1 :].any(axis=1))

"""Telling a lasting rise in step time from noise and from work that comes every few steps.

A trainer may generate only on every fourth step, or evaluate on every fifth. So steps are compared
in blocks of several sizes, one of which evens the pattern out, and every recent block must be slow.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

REMEMBERED_STEPS = 120
_BLOCK_SIZES = (1, 2, 3, 4, 5, 8)
_LEAST_BASELINE_BLOCKS, _BASELINE_STEPS = 8, 40
_LEAST_RATIO, _LEAST_SECONDS = 1.3, 0.5
_RECOVERED_RATIO = 1.15
_SIGMAS = 5.0
_MAD_TO_SIGMA = 1.4826


class Slowdown(NamedTuple):
    """The latest `slow_steps` are slower than the `baseline_steps` before, which took `usual`.

    The first block of them may begin with `lead` steps that were not yet slow.
    """

    block_size: int
    slow_steps: int
    baseline_steps: int
    usual: float
    lead: int


def find_slowdown(seconds: Sequence[float]) -> Slowdown | None:
    """`seconds` holds each step's time, oldest first, and all are positive."""
    for size in _BLOCK_SIZES:
        count = _recent_blocks(size)
        most = count + max(_LEAST_BASELINE_BLOCKS, _BASELINE_STEPS // size)
        blocks = _block_means(seconds[-most * size :], size)
        before, recent = blocks[:-count], blocks[-count:]
        if len(before) < _LEAST_BASELINE_BLOCKS:
            break
        usual = median(before)
        if min(recent) < max(_LEAST_RATIO * usual, usual + _LEAST_SECONDS):
            continue
        noise = _MAD_TO_SIGMA * median(abs(math.log(each / usual)) for each in before)
        noise *= 1 + _LEAST_BASELINE_BLOCKS / len(before)  # Few blocks may be alike by chance.
        if math.log(median(recent) / usual) > _SIGMAS * noise / math.sqrt(count):
            first = len(seconds) - count * size
            gains = [seconds[n] - seconds[n - size] for n in range(first, first + size)]
            lead = next((n for n, gain in enumerate(gains) if gain > max(gains) / 2), 0)
            return Slowdown(size, count * size, len(before) * size, usual, lead)
    return None


def recovered_steps(seconds: Sequence[float], block_size: int, usual: float) -> int:
    """How many of the latest steps show that they are back at `usual`, or 0 if they don't."""
    latest = seconds[-2 * _recent_blocks(block_size) * block_size :]
    return len(latest) if typical(latest, block_size) < _RECOVERED_RATIO * usual else 0


def typical(values: Sequence[float], block_size: int) -> float:
    """The median of the blocks' means, which one stray step can't move."""
    return median(_block_means(values, block_size) or [fmean(values)])


def _recent_blocks(size: int) -> int:
    return max(3, math.ceil(6 / size))


def _block_means(values: Sequence[float], size: int) -> list[float]:
    """The last block ends with the last value."""
    starts = range(len(values) % size, len(values), size)
    return [sum(values[start : start + size]) / size for start in starts]

"""The step at which two runs' series of one metric part, as pure functions.

Two seeds of one config differ at every step, and wander. So the gap between the runs is averaged
over windows of several sizes, and counts only if it is all of these:

- large: a good share of the metric's level, to allow for the wandering;
- clear: it is still that large after taking away several standard errors;
- lasting: its window ends at the last shared step, or covers a quarter of the shared steps.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

MIN_STEPS = 16
_SMALLEST_WINDOW, _WINDOW_GROWTH = 6, 1.4
_MIN_BLOCKS = 8  # With fewer, the noise of a block's mean is not known.
_LONGEST_BLOCK = 12  # Over more steps, a gradual parting would itself be taken for noise.
_STANDARD_ERRORS = 3.5
_LASTING_SHARE = 0.25
_AGREEING_SHARE = 0.1  # Of the gap where it is clear.
_MAD_TO_SIGMA = 1.4826


class LeastGap(NamedTuple):
    """A gap must exceed this `share` of the larger value, and this `absolute` size."""

    share: float
    absolute: float = 0.0


class Split(NamedTuple):
    """Positions in the series: where the gap most likely began, and a window where it is clear."""

    onset: int
    clear: slice


@np.errstate(all="ignore")
def find(a: Values, b: Values, least: LeastGap) -> Split | None:
    """Where two finite series of the same steps part, if they do."""
    if len(a) < MIN_STEPS:
        return None
    windows = [each for size in _sizes(len(a)) if (each := _first_clear(a, b, size, least))]
    if not windows:
        return None
    first = min(windows, key=lambda window: window.stop)
    onset = _onset(a - b, first)
    return Split(onset, slice(max(onset, first.start), first.stop))


def _sizes(steps: int) -> list[int]:
    sizes = [_SMALLEST_WINDOW]
    while sizes[-1] < steps:
        sizes.append(min(steps, math.ceil(_WINDOW_GROWTH * sizes[-1])))
    return sizes


def _window_means(values: Values, size: int) -> Values:
    sums: Values = np.concatenate([[0.0], np.cumsum(values)])
    return (sums[size:] - sums[:-size]) / size


def _first_clear(a: Values, b: Values, size: int, least: LeastGap) -> slice | None:
    level_a, level_b = _window_means(a, size), _window_means(b, size)
    large = np.maximum(least.share * np.maximum(abs(level_a), abs(level_b)), least.absolute)
    is_clear = abs(level_a - level_b) > large + _STANDARD_ERRORS * _standard_errors(a - b, size)
    if size < _LASTING_SHARE * len(a):
        is_clear[:-1] = False
    start = int(np.argmax(is_clear))
    return slice(start, start + size) if is_clear[start] else None


def _standard_errors(gap: Values, size: int) -> Values:
    """Of each window's mean, as the larger of two estimates.

    The window's own changes from step to step show its spikes, and noise that has grown. The whole
    series' changes from block to block show noise that carries over between steps.
    """
    own = _window_means(np.diff(gap) ** 2, size - 1) / 2
    block = min(size, len(gap) // _MIN_BLOCKS, _LONGEST_BLOCK)
    means = _window_means(gap, block)
    changes = means[block:] - means[:-block]
    carried = block * (_MAD_TO_SIGMA * np.median(abs(changes - np.median(changes)))) ** 2 / 2
    errors: Values = np.sqrt(np.maximum(own, carried) / size)
    return errors


def _onset(gap: Values, clear: slice) -> int:
    """The least-squares start of a gap that is zero, and then jumps or grows in a straight line."""
    usual = float(np.mean(gap[clear]))
    towards = np.clip(gap[: clear.stop] * np.sign(usual), -3 * abs(usual), 3 * abs(usual))
    # Counted from the end, position k is a gap that began k + 1 steps before it.
    lengths = np.arange(1.0, len(towards) + 1)
    sums = np.cumsum(towards[::-1])
    jump = sums / np.sqrt(lengths)
    ramp = np.cumsum(sums) / np.sqrt(np.cumsum(lengths**2))
    start = len(towards) - 1 - int(np.argmax(np.maximum(jump, ramp)))
    # A line can fit a jump best by starting early, where the runs still agree.
    return start + int(np.argmax(abs(towards[start:]) > _AGREEING_SHARE * abs(usual)))

"""Which steps keep their rollouts when a run's budget is used up.

Four kinds of step are worth keeping. Each kind lists its steps from the most wanted down, and the
kinds take turns, so that each gets its share of the bytes. What one can't use goes to the rest.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest

FIRST_STEPS = 10
"""How many of a run's first steps are kept. Most faults of set-up are there to see."""
STEPS_AROUND_ALERT = 5
"""How many steps are kept on each side of an alert."""
_FIRST_SHARE, _ALERT_SHARE, _LATEST_SHARE, _HISTORY_SHARE = 1, 3, 3, 3
_MAX_SUPERSEDED_FRACTION = 0.2


def steps_to_keep(sizes: Mapping[int, int], alert_steps: Sequence[int], budget: int) -> set[int]:
    """Choose steps whose sizes add up to at most `budget`.

    Args:
        sizes: The bytes of each step that has rollouts.
        alert_steps: Where alerts began or fired, the most important first.
    """
    steps = sorted(sizes)
    kinds = [
        (iter(steps[:FIRST_STEPS]), _FIRST_SHARE),
        (_around(steps, alert_steps), _ALERT_SHARE),
        (reversed(steps), _LATEST_SHARE),
        (_coarse_to_fine(steps), _HISTORY_SHARE),
    ]
    return _take_in_turns(kinds, sizes, budget)


def superseded_steps_to_keep(
    sizes: Mapping[int, int], alert_steps: Sequence[int], run_budget: int
) -> set[int]:
    """Of a superseded launch, only the steps around alerts stay: they show why it was given up."""
    kinds = [(_around(sorted(sizes), alert_steps), 1)]
    return _take_in_turns(kinds, sizes, int(run_budget * _MAX_SUPERSEDED_FRACTION))


def _take_in_turns(
    kinds: Sequence[tuple[Iterator[int], int]], sizes: Mapping[int, int], budget: int
) -> set[int]:
    kept: set[int] = set()
    turns = [(0.0, index) for index in range(len(kinds))]  # Each kind's bytes, over its share.
    while turns:
        spent, index = heapq.heappop(turns)
        wanted, share = kinds[index]
        step = next((each for each in wanted if each not in kept and sizes[each] <= budget), None)
        if step is not None:
            kept.add(step)
            budget -= sizes[step]
            heapq.heappush(turns, (spent + sizes[step] / share, index))
    return kept


def _around(steps: Sequence[int], alert_steps: Sequence[int]) -> Iterator[int]:
    """The step nearest to each alert, then the second nearest to each, and so on."""
    neighbourhoods = []
    for alert in alert_steps:
        first, last = alert - STEPS_AROUND_ALERT, alert + STEPS_AROUND_ALERT
        near = steps[bisect_left(steps, first) : bisect_right(steps, last)]
        neighbourhoods.append([step for _, step in sorted((abs(s - alert), s) for s in near)])
    return (step for ring in zip_longest(*neighbourhoods) for step in ring if step is not None)


def _coarse_to_fine(steps: Sequence[int]) -> Iterator[int]:
    """The steps in an order such that, however few are taken, they are spread evenly.

    A step ranks by the largest power of two with a multiple above the step before it, up to itself.
    Dropping a step can only raise the next one's rank. So thinning again keeps a subset of the same
    grid, whatever the interval at which a trainer numbers its steps.
    """
    ranks = {step: (before ^ step).bit_length() for before, step in pairwise(steps)}
    return iter(sorted(ranks, key=lambda step: (ranks[step], step), reverse=True))

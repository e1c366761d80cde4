"""Numbers, lists and endings as a person would say them."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby

from rlvitals import catalog

_LISTED = 4
TIMES_USUAL = "times its usual level"


def value(metric: str, number: float) -> str:
    known = catalog.describe(metric)
    if known and known.fraction:
        return percent(number)
    return f"{number:,.0f}" if 999 < abs(number) < 1e9 else f"{number:.3g}"


def percent(share: float) -> str:
    if 0.995 <= share < 1:  # Rounding up to 100% would claim that none is left.
        return f"{math.floor(1000 * share) / 10}%"
    return f"{100 * share:.0f}%" if abs(share) >= 0.0995 else f"{100 * share:.2g}%"


def times_usual(name: str, ratio: float) -> str:
    return f"{name} is {multiple(ratio)} {TIMES_USUAL}"


def multiple(ratio: float) -> str:
    """Such as `2.5` or `140`, to go before "times"."""
    return f"{ratio:,.0f}" if ratio >= 9.95 else f"{ratio:.2g}"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{float(f'{seconds:.2g}'):g} s"


def listing(noun: str, items: Sequence[str]) -> str:
    """Such as `Rank 3`, `Ranks 3 and 4`, or `Ranks 1, 2, 3, 4 and 9 more`."""
    if len(items) > _LISTED + 1:
        items = [*items[:_LISTED], f"{len(items) - _LISTED} more"]
    return f"{noun}{'s' if len(items) > 1 else ''} {joined(items)}"


def joined(items: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def spans(numbers: Iterable[int]) -> list[str]:
    """In order, with three or more in a row as one item, such as `8 to 23`."""
    items = []
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        texts = [str(number) for _, number in run]
        items += [f"{texts[0]} to {texts[-1]}"] if len(texts) > 2 else texts
    return items

"""Numbers, lists and endings as a person would say them."""

import math
from collections.abc import Sequence

from rlvitals import catalog

ENDINGS = {
    "rollback": "undone by a rollback",
    "disabled": "its rule was disabled",
    "unreported": "its metric is no longer sent",
}
"""The words for each `Resolution` that is not a recovery."""
_LISTED = 4


def value(metric: str, number: float) -> str:
    known = catalog.describe(metric)
    if known and known.fraction:
        return percent(number)
    return f"{number:,.0f}" if 999 < abs(number) < 1e9 else f"{number:.3g}"


def percent(share: float) -> str:
    if 0.995 <= share < 1:  # Rounding up to 100% would claim that none is left.
        return f"{math.floor(1000 * share) / 10}%"
    return f"{100 * share:.0f}%" if abs(share) >= 0.0995 else f"{100 * share:.2g}%"


def multiple(ratio: float) -> str:
    """Such as `2.5` or `140`, to go before "times"."""
    return f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.2g}"


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{float(f'{seconds:.2g}'):g} s"


def listing(noun: str, items: Sequence[str]) -> str:
    """Such as `Rank 3`, `Ranks 3 and 4`, or `Ranks 1, 2, 3, 4 and 9 more`."""
    if len(items) == 1:
        return f"{noun} {items[0]}"
    if len(items) > _LISTED + 1:
        items = [*items[:_LISTED], f"{len(items) - _LISTED} more"]
    return f"{noun}s {', '.join(items[:-1])} and {items[-1]}"

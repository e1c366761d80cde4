"""Writing JSON in pieces, for a value that is too large to build whole."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

_HOLE = b"\0"  # JSON never holds this byte.
HOLE: Any = msgspec.Raw(_HOLE)
"""Stands in a value for the items of one large list, or the entries of one large object."""


def filled(
    value: Any, parts: Iterable[Iterable[bytes]], brackets: bytes = b"[]"
) -> Iterator[bytes]:
    """The JSON of a value that holds one `HOLE`.

    Args:
        parts: What goes in the hole, with commas between. Each is given as its pieces.
        brackets: What goes around them.
    """
    before, after = msgspec.json.encode(value).split(_HOLE)
    yield before + brackets[:1]
    for number, pieces in enumerate(parts):
        if number:
            yield b","
        yield from pieces
    yield brackets[1:] + after


def contents(batches: Iterable[list[Any] | dict[str, Any]]) -> Iterator[list[bytes]]:
    """A part for `filled` from each batch of items or entries."""
    return ([msgspec.json.encode(batch)[1:-1]] for batch in batches if batch)

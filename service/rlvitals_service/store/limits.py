"""What one run may hold, so that its flood of names or labels harms no other."""

from typing import Any

from rlvitals_service.errors import RequestError

MAX_ROLES = 32
MAX_METRICS = 5_000
MAX_LABELS = 32
MAX_SLICES = 10_000
SLICE_WINDOW = 1_000
"""Slices are limited for every so many steps, because a policy version is a new one each step."""
MAX_SLICED_VALUES = 250_000
"""Those slices times the metrics that have any. It bounds the memory that pooling a step takes."""
MAX_PROCESSES = 2**17
MAX_VALUES = 250_000
"""In one push, counting a value once more for each label of its record's slice."""


def check(field: str, what: str, known: set[Any], new: set[Any], limit: int) -> None:
    if len(known) + len(new) > limit and len(known) + len(new - known) > limit:
        raise exceeded(field, f"{limit:,} {what}", "Keep steps and sample ids out of them.")


def exceeded(field: str, limit: str, cure: str) -> RequestError:
    return RequestError(422, field, f"this would pass the limit of {limit}. {cure}")

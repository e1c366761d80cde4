"""What one push and one run may hold, so that a flood of names or labels harms no other run.

`check` enforces the limit on a push. The others depend on what is stored, so the store does.
"""

from rlvitals import wire

MAX_VALUES = 250_000
"""In a push, counting a value once more for each label of its record's slice."""
MAX_ROLES = 32
"""In a run."""
MAX_PROCESSES = 2**17
"""In an attempt."""
MAX_METRICS = 5_000
"""In one role of a run."""
MAX_LABELS = 32
"""In one role of a run."""
MAX_SLICES = 10_000
"""In each `SLICE_WINDOW` steps of a role. A slice is a label with one of its values."""
SLICE_WINDOW = 1_000
"""Slices are counted afresh every so many steps, because a policy version is new at each step."""
MAX_SLICED_VALUES = 250_000
"""Those slices times the metrics that have any. It bounds the memory that pooling a step takes."""


def exceeded(field: str, limit: str, cure: str) -> wire.PushError:
    return wire.PushError(field, f"this would pass the limit of {limit}. {cure}")

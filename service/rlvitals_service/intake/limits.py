"""What one push and one run may hold, so that a flood of names or labels harms no other run.

A push is refused if it passes one of the first three limits. Past the others, `excess` drops what
is too much and keeps the rest.
"""

from rlvitals import wire

MAX_VALUES = 250_000
"""In a push, counting a value once more for each label of its record's slice."""
MAX_ROLES = 32
"""In a run."""
MAX_PROCESSES = 2**17
"""In an attempt."""

MAX_METRICS = 5_000
"""In one role of a run. A main metric is taken even beyond this."""
MAX_LABELS = 32
"""In one role of a run. One of the `USUAL_LABELS` is taken even beyond this."""
USUAL_LABELS = frozenset(
    {"data_source", "env", "lag", "sampler", "task", "turn", "update", "version"}
)
MAX_SLICES = 10_000
"""In each `SLICE_WINDOW` steps of a role. A slice is a label with one of its values."""
SLICE_WINDOW = 1_000
"""Slices are counted afresh every so many steps, because a policy version is new at each step."""
MAX_SLICED_VALUES = 250_000
"""Each label's slices times its metrics, summed. It bounds the memory that pooling a step takes."""
RESERVED_SLICES, RESERVED_SLICED_VALUES = 1_000, 32_000
"""What each label may have even when other labels have used up those two limits."""


def exceeded(field: str, limit: str, cure: str) -> wire.PushError:
    return wire.PushError(field, f"this would pass the limit of {limit}. {cure}")

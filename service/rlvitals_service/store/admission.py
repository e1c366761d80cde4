"""Keeping a stream's metric names, labels and slices within `intake.limits`."""

from typing import Any

from rlvitals_service.intake import limits
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.store.streams import Contents


def admit(contents: Contents, checked: CheckedPush) -> None:
    """Add a push's names to a stream's contents, or raise `wire.PushError` and change nothing."""
    _check_room("stats", "metric names", contents.metrics, checked.metrics, limits.MAX_METRICS)
    if checked.slice_hashes:
        _admit_slices(contents, checked)
    contents.metrics |= checked.metrics


def _admit_slices(contents: Contents, checked: CheckedPush) -> None:
    _check_room("slice", "slice labels", contents.labels, checked.labels, limits.MAX_LABELS)
    in_window = f"slices in {limits.SLICE_WINDOW:,} steps"
    sliced_metrics = contents.sliced | checked.sliced_metrics
    for window, new in sorted(checked.slice_hashes.items()):
        known = contents.slice_hashes if window == contents.slice_window else set()
        _check_room("slice", in_window, known, new, limits.MAX_SLICES)
        hashes = known if new <= known else known | new
        if len(sliced_metrics) * len(hashes) > limits.MAX_SLICED_VALUES:
            limit = f"{limits.MAX_SLICED_VALUES:,} for sliced metrics times {in_window}"
            raise limits.exceeded("slice", limit, "Slice fewer metrics, or by fewer values.")
    # Only the push's last window is remembered, since steps mostly arrive in order.
    contents.slice_window, contents.slice_hashes = window, hashes
    contents.sliced = sliced_metrics
    contents.labels |= checked.labels


def _check_room(field: str, what: str, known: set[Any], new: set[Any], limit: int) -> None:
    if len(known) + len(new - known) > limit:
        raise limits.exceeded(field, f"{limit:,} {what}", "Keep steps and sample ids out of them.")

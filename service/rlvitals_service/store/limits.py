"""The former home of `intake.limits`."""

from rlvitals_service.intake.limits import MAX_LABELS, MAX_METRICS, MAX_SLICES

__all__ = ["MAX_LABELS", "MAX_METRICS", "MAX_SLICES"]

"""Naming the cause of a mismatch from the log-probs of one batch, with NumPy alone."""

from rlvitals.diagnosis.pipeline import diagnose
from rlvitals.diagnosis.results import CAUSES, CauseFinding, Diagnosis

__all__ = ["CAUSES", "CauseFinding", "Diagnosis", "diagnose"]

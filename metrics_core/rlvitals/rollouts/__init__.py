"""Whole responses, token by token: the batch, its NumPy form, its sample, and its wire format.

Nothing here imports torch. A caller who holds tensors has loaded it already.
"""

from rlvitals.rollouts.batch import Rollouts
from rlvitals.rollouts.response import REASONS, Response

__all__ = ["REASONS", "Response", "Rollouts"]

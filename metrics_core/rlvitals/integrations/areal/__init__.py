"""Watch AReaL: call `watch()` before making the `PPOTrainer`."""

from rlvitals.integrations.areal.driver import watch

__all__ = ["watch"]

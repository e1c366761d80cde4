"""Exactly pooled metrics for RL training of language models.

The names in `__all__` are the whole public API; submodules are internal. Each name is imported
on first use, so `import rlvitals` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlvitals.client.reader import Client
    from rlvitals.corrections.config import Correction, Reject, Weights
    from rlvitals.diagnosis import Diagnosis, diagnose
    from rlvitals.integrations.trl import attach
    from rlvitals.reporting.guard import Guard
    from rlvitals.reporting.reporter import Reporter
    from rlvitals.rollouts.batch import Rollouts
    from rlvitals.stats import Stats
    from rlvitals.summary import Summary
    from rlvitals.tensors.advantages import group_advantages
    from rlvitals.tensors.correction import correct
    from rlvitals.tensors.critic import value_stats
    from rlvitals.tensors.kl import exact_kl
    from rlvitals.tensors.loss import aggregate_loss, loss_weight
    from rlvitals.tensors.measure import measure
    from rlvitals.tensors.mismatch import mismatch_stats, rejection_stats
    from rlvitals.tensors.policy import policy_stats

__all__ = [
    "Client",
    "Correction",
    "Diagnosis",
    "Guard",
    "Reject",
    "Reporter",
    "Rollouts",
    "Stats",
    "Summary",
    "Weights",
    "aggregate_loss",
    "attach",
    "correct",
    "diagnose",
    "exact_kl",
    "group_advantages",
    "loss_weight",
    "measure",
    "mismatch_stats",
    "policy_stats",
    "rejection_stats",
    "value_stats",
]

_MODULES = {
    "Client": "client.reader",
    "Correction": "corrections.config",
    "Diagnosis": "diagnosis",
    "Guard": "reporting.guard",
    "Reject": "corrections.config",
    "Reporter": "reporting.reporter",
    "Rollouts": "rollouts.batch",
    "Stats": "stats",
    "Summary": "summary",
    "Weights": "corrections.config",
    "aggregate_loss": "tensors.loss",
    "attach": "integrations.trl",
    "correct": "tensors.correction",
    "diagnose": "diagnosis",
    "exact_kl": "tensors.kl",
    "group_advantages": "tensors.advantages",
    "loss_weight": "tensors.loss",
    "measure": "tensors.measure",
    "mismatch_stats": "tensors.mismatch",
    "policy_stats": "tensors.policy",
    "rejection_stats": "tensors.mismatch",
    "value_stats": "tensors.critic",
}

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rlvitals' has no attribute {name!r}")
        try:
            module = import_module(f"rlvitals.{_MODULES[name]}")
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise ImportError(
                f"rlvitals.{name} needs PyTorch. Install torch, or rlvitals with its `torch` extra."
            ) from error
        globals()[name] = value = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return __all__

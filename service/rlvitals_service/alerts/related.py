"""The metrics that an engineer reads beside an alert's own."""

from collections.abc import Mapping, Sequence

import msgspec

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals_service.alerts.incidents import is_liveness
from rlvitals_service.alerts.model import Alert
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store import metric_names, streams

_MOST = 4
_TRAINING_ROLES = ("trainer", "driver")  # One job's metrics are divided between these.

_OF_REJECTION = ("k3", "rejection_fraction", "staleness", "approxkl", "response_length")
_OF_MISMATCH = ("rejection_fraction", "k3", "abs_log_ratio", "staleness", "approxkl", "entropy")
_OF_UPDATE = ("approxkl", "clipfrac", "grad_norm", "lr", "entropy")
_OF_LENGTH = ("response_length", "truncated_fraction", "repetition_fraction", "reward", "entropy")
_OF_REWARD = ("reward", "response_length", "entropy", "truncated_fraction", "invalid_fraction")
_BESIDE = {
    **dict.fromkeys(("rejection_fraction", "seq_rejection_fraction"), _OF_REJECTION),
    **dict.fromkeys(("zero_weight_fraction", "effective_sample_size"), _OF_REJECTION),
    **dict.fromkeys(("k1", "k2", "k3", "abs_log_ratio", "staleness"), _OF_MISMATCH),
    **dict.fromkeys(("approxkl", "clipfrac", "grad_norm", "policy_loss"), _OF_UPDATE),
    **dict.fromkeys(("response_length", "truncated_fraction", "repetition_fraction"), _OF_LENGTH),
    **dict.fromkeys(("reward", "zero_advantage_fraction", "invalid_fraction"), _OF_REWARD),
    "entropy": ("reward", "response_length", "approxkl", "repetition_fraction"),
    "ref_k3": ("reward", "entropy", "approxkl", "lr"),
    "value_loss": ("reward", "value_clipfrac", "grad_norm"),
}


class RoleMetric(msgspec.Struct, frozen=True):
    role: str
    metric: str


def metrics_beside(
    alert: Alert, incident: Sequence[Alert], roles: Mapping[str, streams.Stream]
) -> list[RoleMetric]:
    """Those of its incident's other alerts, then those that usually explain its own.

    Only metrics that the run has are named.
    """
    is_shared = alert.role in (*_TRAINING_ROLES, EVAL_ROLE)
    searched = (alert.role, *_TRAINING_ROLES) if is_shared else (alert.role,)
    readable = {role: metric_names.readable(stream) for role, stream in roles.items()}
    found = [RoleMetric(each.role, each.metric) for each in incident if not is_liveness(each)]
    for metric in _usually_beside(alert):
        holder = next((role for role in searched if metric in readable.get(role, ())), None)
        if holder is not None:
            found.append(RoleMetric(holder, metric))
    own = RoleMetric(alert.role, alert.metric)
    return [
        each
        for each in dict.fromkeys(found)
        if each != own and each.metric in readable.get(each.role, ())
    ][:_MOST]


def _usually_beside(alert: Alert) -> Sequence[str]:
    if alert.metric.startswith(CRITERION_PREFIX):
        return _OF_REJECTION
    if alert.role == EVAL_ROLE or alert.metric.startswith("reward/"):
        return _OF_REWARD
    return _BESIDE.get(alert.metric, ())

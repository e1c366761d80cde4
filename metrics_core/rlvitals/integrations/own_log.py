"""The scalars that a trainer logs itself, which are passed on beside our pooled metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlvitals.catalog import EVAL_ROLE
from rlvitals.dialects import Dialect


@dataclass
class TrainerLog:
    """One entry of a trainer's log.

    Attributes:
        own: Each value under the trainer's prefix, so that it never joins our pooled metrics.
        copies: Those that are also reported under a catalog name, such as `grad_norm`.
        evaluation: An evaluation's values, under the names that an import gives them.
    """

    own: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)


def read_log(prefix: str, dialect: Dialect, logged: Mapping[str, Any]) -> TrainerLog:
    """Sort the single numbers in `logged`, whose names are those of `dialect`."""
    log = TrainerLog()
    for name, value in logged.items():
        if not _is_scalar(value):
            continue
        log.own[f"{prefix}/{name}"] = value
        role, metric = dialect.translate(str(name))
        if role == EVAL_ROLE:
            log.evaluation[metric] = value
        if copy := dialect.copy_of(str(name)):
            role, metric = copy
            (log.evaluation if role == EVAL_ROLE else log.copies).setdefault(metric, value)
    return log


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))

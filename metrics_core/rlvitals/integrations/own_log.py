"""The scalars that a trainer logs itself, which are passed on beside our pooled metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlvitals import catalog
from rlvitals.catalog import COMPONENT_PREFIX, EVAL_ROLE
from rlvitals.dialects import Dialect
from rlvitals.phases import SECONDS_PREFIX


@dataclass
class TrainerLog:
    """One entry of a trainer's log.

    Attributes:
        own: Each value under the trainer's prefix, so that it never joins our pooled metrics.
        equivalents: Training values under the catalog's names, as an import gives them. They are
            for a trainer whose tensors are out of reach, and must not join pooled metrics.
        evaluation: An evaluation's values, under the names that an import gives them.
    """

    own: dict[str, Any] = field(default_factory=dict)
    equivalents: dict[str, Any] = field(default_factory=dict)
    evaluation: dict[str, Any] = field(default_factory=dict)

    @property
    def copies(self) -> dict[str, Any]:
        """The equivalents that the trainer's tensors don't give, such as `grad_norm`."""
        return {
            name: value
            for name, value in self.equivalents.items()
            if name in ("grad_norm", "lr") or name.startswith((COMPONENT_PREFIX, SECONDS_PREFIX))
        }


def read_log(prefix: str, dialect: Dialect, logged: Mapping[str, Any]) -> TrainerLog:
    """Sort the single numbers in `logged`, whose names are those of `dialect`."""
    log = TrainerLog()
    scalars = {str(name): value for name, value in logged.items() if _is_scalar(value)}
    dialect = dialect.among(scalars)
    for name, value in scalars.items():
        log.own[f"{prefix}/{name}"] = value
        role, metric = dialect.translate(name)
        if role == EVAL_ROLE:
            log.evaluation[metric] = value
        elif metric in catalog.METRICS:
            log.equivalents[metric] = value
        copy = dialect.find_copy(name)
        if not copy or (copy.convert and not isinstance(value, int | float)):
            continue  # Converting a tensor would wait for its device.
        if (copied := copy.value_of(value)) is not None:
            (log.evaluation if copy.role == EVAL_ROLE else log.equivalents)[copy.metric] = copied
    return log


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))

"""The names of the list's columns, and each metric's latest value."""

from collections.abc import Mapping, Sequence

import msgspec

from rlvitals.catalog import HEADLINE
from rlvitals_service.alerts.rules.evaluation import EVALUATION
from rlvitals_service.store import streams, totals
from rlvitals_service.store.database import Transaction

FIELDS = ("run", "health", "step", "created_at", "heard_at")
CONFIG_PREFIX = "config."
_MAIN_ROLES = ("trainer", "driver")
_OLD_AFTER_STEPS = 10


class LatestValue(msgspec.Struct, gc=False):
    """A metric's mean at the highest closed step that counts and has it.

    Attributes:
        old: Whether more than ten steps have closed since. For a role other than the trainer and
            the driver, only its own steps count, so the latest evaluation is never old.
    """

    role: str
    metric: str
    step: int
    mean: float | None
    old: bool


def column_of(role: str, metric: str) -> str:
    """The trainer's and the driver's metrics go by their own names, unless those are taken."""
    is_taken = metric in FIELDS or metric.startswith(CONFIG_PREFIX)
    return metric if role in _MAIN_ROLES and not is_taken else f"{role}:{metric}"


def read(tx: Transaction, run_streams: Sequence[streams.Stream]) -> dict[str, LatestValue]:
    """Every metric of one run, by column. If both have it, the trainer's hides the driver's."""
    by_role = {stream.role: totals.load(tx, stream.id) for stream in run_streams}
    main_step = max((by_role[r].step or 0 for r in _MAIN_ROLES if r in by_role), default=0)
    found = {}
    for role in sorted(by_role, key=lambda role: role == "trainer"):
        reached = main_step if role in _MAIN_ROLES else by_role[role].step or 0
        for metric, (step, mean) in by_role[role].latest.items():
            is_old = reached - step > _OLD_AFTER_STEPS
            found[column_of(role, metric)] = LatestValue(role, metric, step, mean, is_old)
    return found


def scores(values: Mapping[str, LatestValue]) -> list[str]:
    """The columns that hold an evaluation's score."""
    return [name for name, each in values.items() if EVALUATION.watches(each.role, each.metric)]


def default_columns(present: Mapping[str, object], score_counts: Mapping[str, int]) -> list[str]:
    """Reward, the evaluation score that most runs have, and the headline metrics, if present."""
    score = sorted(score_counts, key=lambda name: (-score_counts[name], len(name), name))[:1]
    return [name for name in ("reward", *score, *HEADLINE) if name in present]

"""A sudden rise of the learning rate, shortly before an alert on the size of the updates."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from rlvitals_service.alerts.lifecycle import UPDATE_SIZE_RULES
from rlvitals_service.alerts.model import RELATED_STEPS, Alert
from rlvitals_service.alerts.rules.update import RAISED_LR
from rlvitals_service.store import points
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

METRIC = "lr"
_STEPS_READ = 100
_LEAST_EARLIER_REPORTS = 3  # A linear warm-up doubles between its first reports.


class LearningRateJump(NamedTuple):
    """It was `before` at `previous_step`, and `after` at its next report, at `step`."""

    previous_step: int
    step: int
    before: float
    after: float


def jump_before(tx: Transaction, alert: Alert, window: Window) -> LearningRateJump | None:
    """The first that could explain an alert. `window` names the stream and launch to read."""
    if alert.rule not in UPDATE_SIZE_RULES:
        return None
    onset = alert.first_step
    # A trainer that logs every few steps reports the rise after the alert.
    steps = replace(window, first=max(0, onset - _STEPS_READ), last=onset + RELATED_STEPS)
    found = points.read(tx, steps, METRIC, None, None)
    rates = [(p.step, p.mean) for each in found for p in each.points if p.mean is not None]
    recent = (each for each in _jumps(rates) if each.step >= onset - RELATED_STEPS)
    return next((each for each in recent if each.previous_step < onset), None)


def _jumps(rates: list[tuple[int, float]]) -> Iterable[LearningRateJump]:
    """Each rate that is well above all those before it."""
    for index in range(_LEAST_EARLIER_REPORTS, len(rates)):
        (previous_step, before), (step, after) = rates[index - 1 : index + 1]
        if 0 < RAISED_LR * max(rate for _, rate in rates[:index]) <= after:
            yield LearningRateJump(previous_step, step, before, after)

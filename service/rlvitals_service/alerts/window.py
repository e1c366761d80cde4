"""Where an alert's evidence is: which steps, of which launch, and which other metrics bear on it.

It is worked out for each reply, and never stored, since a later rollback changes the answer.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Literal

import msgspec

from rlvitals.catalog import CRITERION_PREFIX
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.wire import MAX_INTEGER
from rlvitals_service.alerts import earlier_launch, related, storage
from rlvitals_service.alerts.evidence import STEPS_COMPARED
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.nonfinite import NONFINITE
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction

_STEPS_BEFORE, _STEPS_AFTER, _STEPS_AFTER_RECOVERY = 40, 60, 20


class StepBounds(msgspec.Struct, frozen=True):
    """Some steps. The bounds are inclusive, and are sent under the names that queries take."""

    first: int = msgspec.field(name="from")
    last: int = msgspec.field(name="to")


class AlertWindow(msgspec.Struct):
    """Where to look for one alert.

    Attributes:
        drawn: The steps to draw, with its recovery. They may reach past the run's last step.
        focus: The steps behind its message, to pool. The last is the one to quote.
        before: The drawn steps before the change began, if there are any.
        earlier: For each role whose steps here were since rolled back, how to read them.
        criterion: The rejection criterion that it blames.
        worse: The way in which its metric moved.
        related: The metrics to read beside its own, the closest first.
    """

    drawn: StepBounds
    focus: StepBounds
    before: StepBounds | None
    earlier: dict[str, earlier_launch.EarlierLaunch]
    criterion: str | None
    worse: Literal["higher", "lower"] | None
    related: list[related.RoleMetric]


class WindowedAlert(Alert, kw_only=True):
    """An alert as the API gives it."""

    window: AlertWindow


def with_windows(tx: Transaction, alerts: Sequence[Alert]) -> list[WindowedAlert]:
    """`alerts` must be all those of their runs, so that each incident is whole."""
    incidents: defaultdict[int, list[Alert]] = defaultdict(list)
    for alert in alerts:
        incidents[alert.incident].append(alert)
    runs = {run: _RunRoles(tx, run) for run in {alert.run for alert in alerts}}
    return [_windowed(each, incidents[each.incident], runs[each.run]) for each in alerts]


def with_window(tx: Transaction, alert: Alert) -> WindowedAlert:
    incident = [each for each in storage.load(tx, alert.run) if each.incident == alert.incident]
    return _windowed(alert, incident, _RunRoles(tx, alert.run))


class _RunRoles:
    """A run's streams and their launches, read once for all of its alerts."""

    def __init__(self, tx: Transaction, run: str) -> None:
        self._tx = tx
        self.streams = {stream.role: stream for stream in streams.of_run(tx, run)}
        self.launches = cache(self._read_launches)

    def _read_launches(self, role: str) -> list[earlier_launch.StoredLaunch]:
        stream = self.streams.get(role)
        return earlier_launch.launches_of(self._tx, stream) if stream else []


def _windowed(alert: Alert, incident: Sequence[Alert], roles: _RunRoles) -> WindowedAlert:
    focus = _focus(alert)
    # Evaluations come seldom, so a few dozen steps may hold none.
    first = 0 if alert.role == EVAL_ROLE else max(0, alert.first_step - _STEPS_BEFORE)
    recovered = (alert.resolved_step or 0) + _STEPS_AFTER_RECOVERY
    drawn = StepBounds(first, min(max(focus.last + _STEPS_AFTER, recovered), MAX_INTEGER))
    window = AlertWindow(
        drawn=drawn,
        focus=focus,
        before=StepBounds(first, alert.first_step - 1) if alert.first_step > first else None,
        earlier=earlier_launch.find(alert, drawn.last, roles.streams, roles.launches),
        criterion=_criterion(alert),
        worse=_direction(alert),
        related=related.metrics_beside(alert, incident, roles.streams),
    )
    return WindowedAlert(**msgspec.structs.asdict(alert), window=window)


def _focus(alert: Alert) -> StepBounds:
    """The steps up to its firing, unless it has named other suspects since."""
    has_moved = alert.initial is not None and alert.initial.suspects != alert.suspects
    if has_moved and (latest := alert.latest_step) is not None:
        return StepBounds(min(max(alert.first_step, latest - STEPS_COMPARED + 1), latest), latest)
    return StepBounds(min(alert.first_step, alert.step), alert.step)


def _criterion(alert: Alert) -> str | None:
    named = [each.get("criterion") for each in alert.suspects]
    if alert.metric.startswith(CRITERION_PREFIX):
        named.append(alert.metric.removeprefix(CRITERION_PREFIX))
    return next((name for name in named if name in CRITERIA), None)


def _direction(alert: Alert) -> Literal["higher", "lower"] | None:
    if alert.rule == NONFINITE.name:  # Its value counts the bad values, and is not the metric's.
        return None
    if alert.value is None or alert.baseline is None or alert.value == alert.baseline:
        return None
    return "higher" if alert.value > alert.baseline else "lower"

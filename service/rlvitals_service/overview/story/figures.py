"""A few figures for each of a story's metrics: before the trouble, in it, and after it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.earlier_launch import EarlierLaunch
from rlvitals_service.alerts.incidents import is_liveness
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.related import RoleMetric
from rlvitals_service.overview.story.model import StoryFigure, StoryMetric, StoryPeriod
from rlvitals_service.store import metric_names, points, reach, streams
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

_STEPS_POOLED = 10
_RELAUNCHED = "Relaunched"  # The one period that is read from the steps that count now.


class FigureReader(NamedTuple):
    """Reads the launch of an incident. `earlier` is that of its lead alert's window."""

    tx: Transaction
    roles: Mapping[str, streams.Stream]
    earlier: Mapping[str, EarlierLaunch]

    def periods(
        self, main: RoleMetric, lead: Alert, alerts: Sequence[Alert], relaunched_from: int | None
    ) -> list[StoryPeriod]:
        """The columns. Each is cut to the closed steps on which `main` was reported."""
        # A symptom that was noticed after its cause may reach back into healthy drift.
        onset = min(each.first_step for each in alerts if each.step <= lead.step)
        last_fired = max(each.step for each in alerts)
        if is_liveness(lead):
            found = [self._ending("Last steps", main, 0, onset)]
        else:
            found = [self._ending("Before", main, 0, onset - 1)]
            fired = sorted({min(each.step for each in alerts), last_fired})
            labels = ["At the alert"] if len(fired) == 1 else ["First alert", "Last alert"]
            found += map(StoryPeriod, labels, fired, fired)
            found.append(self._outcome(main, alerts, last_fired))
        if relaunched_from is not None:
            first = max(relaunched_from, onset + 1 if is_liveness(lead) else lead.step)
            found.append(self._beginning(_RELAUNCHED, main, first))
        return [each for each in found if each]

    def metric(self, source: RoleMetric, periods: Sequence[StoryPeriod]) -> StoryMetric:
        is_pooled = source.metric not in metric_names.unpooled(self.roles[source.role])
        figures = [self._figure(source, period) for period in periods]
        earlier = self.earlier.get(source.role)
        return StoryMetric(source.role, source.metric, earlier, is_pooled, figures)

    def launch_of(self, role: str) -> Window:
        """All of a role's steps, in the launch of the incident."""
        return self._window(role, "", 0, MAX_INTEGER)

    def last_step(self, role: str) -> int:
        if role in self.earlier:
            return self.earlier[role].last_step
        reported = reach.reported(self.tx, Window(self.roles[role].id))
        return reported.last if reported else 0

    def _outcome(
        self, main: RoleMetric, alerts: Sequence[Alert], last_fired: int
    ) -> StoryPeriod | None:
        if all(each.resolution in ("recovered", "superseded") for each in alerts):
            recovered = max(each.resolved_step or each.step for each in alerts)
            return self._beginning("Recovered", main, recovered)
        if any(each.state == "firing" for each in alerts):
            return self._ending("Latest", main, last_fired + 1, self.last_step(main.role))
        last_seen = max(each.latest_step or each.step for each in alerts)
        return self._ending("Last seen", main, last_fired + 1, last_seen)

    def _ending(self, label: str, main: RoleMetric, first: int, last: int) -> StoryPeriod | None:
        """The latest few steps between two, however seldom the metric is sent."""
        reach_back = _STEPS_POOLED
        while True:
            start = max(first, last - 2 * reach_back)
            if steps := self._closed_steps(main, label, start, last):
                recent = [step for step in steps if step > steps[-1] - _STEPS_POOLED]
                return StoryPeriod(label, recent[0], recent[-1])
            if start == first:
                return None
            reach_back *= 10

    def _beginning(self, label: str, main: RoleMetric, first: int) -> StoryPeriod | None:
        steps = self._closed_steps(main, label, first, first + _STEPS_POOLED - 1)
        return StoryPeriod(label, steps[0], steps[-1]) if steps else None

    def _window(self, role: str, label: str, first: int, last: int) -> Window:
        earlier = None if label == _RELAUNCHED else self.earlier.get(role)
        selector = (earlier.attempt, earlier.launch) if earlier else ()
        return Window(self.roles[role].id, first, min(last, MAX_INTEGER), *selector)

    def _closed_steps(self, source: RoleMetric, label: str, first: int, last: int) -> list[int]:
        if first > last:
            return []
        window = self._window(source.role, label, first, last)
        found = points.read(self.tx, window, source.metric, None, None)
        return [point.step for each in found for point in each.points if point.state != "open"]

    def _figure(self, source: RoleMetric, period: StoryPeriod) -> StoryFigure | None:
        steps = self._closed_steps(source, period.label, period.first, period.last)
        borrows = not steps and period.first == period.last
        if borrows:  # Many metrics come only at the steps that sample or evaluate.
            since = max(0, period.first - _STEPS_POOLED)
            steps = self._closed_steps(source, period.label, since, period.last)[-1:]
        if not steps:
            return None
        window = self._window(source.role, period.label, steps[0], steps[-1])
        [pooled] = points.read(self.tx, window, source.metric, None, 1)[0].points
        mean = pooled.mean if pooled.mean is not None and math.isfinite(pooled.mean) else None
        words = [] if mean is None else [phrases.value(source.metric, mean)]
        if pooled.nonfinite:
            words.append(f"{pooled.nonfinite:,} non-finite")
        text = ", and ".join(words) or "undefined"
        return StoryFigure(mean, pooled.nonfinite, f"{text} (step {steps[0]})" if borrows else text)

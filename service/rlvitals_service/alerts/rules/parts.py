"""Rules on many series at once, any of which can fail while the totals hardly move.

Their number and names are not known beforehand, so each keeps only a short history and gets one
cheap test, whose threshold rises with their number.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.recovery import CALM_STEPS
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.state import PooledStep, RoleState

MAX_SERIES = 1024
"""For each rule and role. Past it, the stale series go first, and then those with least history."""
_KEPT_POINTS = 36
_STALE_STEPS = 200
_FALSE_ALARM_ODDS = 1e7  # One step in so many would alert, if the noise were normal and known.
_SAME_TROUBLE_STEPS = 5
_SEPARATOR = "\n"  # No metric's or label's name holds one.


class SeriesName(NamedTuple):
    """A metric, or one slice of it."""

    metric: str
    label: str = ""
    value: str = ""


class Decline(NamedTuple):
    """A series whose `points` are worse than its `baseline`."""

    name: SeriesName
    baseline: float
    points: Sequence[Observation]

    @property
    def level(self) -> float:
        return fmean(point.value for point in self.points[-CALM_STEPS:])


Tracks = Mapping[SeriesName, Track]


class ManySeriesRule(StepRule[list[Decline]]):
    """One alert for all of its series that are failing. Its breach lists them, the newest first.

    A failing series' points are in its track's `while_firing`, and its `anchor` is the level that
    it fell from, at the step where that was found.
    """

    calm_points = CALM_STEPS

    @abstractmethod
    def read(self, step: PooledStep) -> Iterator[tuple[SeriesName, Observation]]:
        """The series that have a value at this step."""

    @abstractmethod
    def detector(self, name: SeriesName) -> Detector:
        """What counts as a change in one of them."""

    @abstractmethod
    def judge(self, name: SeriesName, tracks: Tracks) -> Decline | None:
        """Test one series, whose `baseline` ends with the new point. `tracks` are this step's."""

    def is_covered(self, name: SeriesName, step: int, state: RoleState) -> bool:
        """Whether another rule's firing alert speaks for this series, which is then not tested."""
        return False

    def detect(self, step: PooledStep, state: RoleState) -> list[Decline] | None:
        tracks = self._advance(step, state)
        return self._failing(tracks) or None

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        self._advance(step, state)
        tracks = self._stored(state)
        was_failing = bool(self._failing(tracks))
        for track in tracks.values():
            if track.while_firing and not step.is_amendment:
                track.note_presence(track.while_firing[-1].step == step.number)
                if track.is_abandoned:
                    track.while_firing, track.anchor, track.absent = [], None, 0
        if not (failing := self._failing(tracks)):
            return AlertUpdate("unreported" if was_failing else "recovered")
        found = tracks[failing[0].name].anchor
        is_news = found and found.step == step.number > alert.step + _SAME_TROUBLE_STEPS
        if is_news or all(each.name.metric != alert.metric for each in failing):
            return AlertUpdate("superseded")
        return None

    def review(self, step: PooledStep, state: RoleState, alert: Alert) -> list[Decline] | None:
        failing = self._failing(self._stored(state))
        failing.sort(key=lambda each: each.name.metric != alert.metric)
        return failing if failing and failing[0].points[-1].step == step.number else None

    def _advance(self, step: PooledStep, state: RoleState) -> Tracks:
        """Take in a step, and return the tracks that have a value at it."""
        tracks, is_new = {}, False
        for name, point in self.read(step):
            key = _SEPARATOR.join((self.name, *name))
            if (track := state.tracks.get(key)) is None:
                track = state.tracks[key] = Track()
                is_new = True
            if (latest := track.latest) and latest.step >= point.step:
                if latest.step > point.step:
                    _insert_late(track, point)
                    continue
                (track.while_firing or track.baseline)[-1] = point
            else:
                (track.while_firing or track.baseline).append(point)
            del track.baseline[:-_KEPT_POINTS], track.while_firing[1:-_KEPT_POINTS]
            tracks[name] = track
        healthy = [name for name, track in tracks.items() if not track.while_firing]
        healthy = [name for name in healthy if not self.is_covered(name, step.number, state)]
        declines = [decline for name in healthy if (decline := self.judge(name, tracks))]
        for name, track in tracks.items():
            if track.while_firing:
                self._end_if_calm(name, track)
        for name, baseline, points in declines:
            track = tracks[name]
            track.anchor, track.while_firing = Observation(step.number, baseline), list(points)
            del track.baseline[-len(points) :]
        if is_new and len(state.tracks) > MAX_SERIES:
            self._evict(state, step.number)
        return tracks

    def _end_if_calm(self, name: SeriesName, track: Track) -> None:
        latest, anchor = track.while_firing[-self.calm_points :], track.anchor
        # A rollback to before it was found takes the anchor away.
        if anchor is None or (
            latest[0].step > anchor.step
            and not self.detector(name).matters(fmean(p.value for p in latest), anchor.value, 0.5)
        ):
            track.baseline += latest
            track.while_firing, track.anchor = [], None

    def _failing(self, tracks: Tracks) -> list[Decline]:
        found = [
            (track.anchor.step, Decline(name, track.anchor.value, track.while_firing))
            for name, track in tracks.items()
            if track.while_firing and track.anchor
        ]
        return [decline for _, decline in sorted(found, key=lambda each: -each[0])]

    def _stored(self, state: RoleState) -> dict[SeriesName, Track]:
        prefix = self.name + _SEPARATOR
        return {
            SeriesName(*key.split(_SEPARATOR, 3)[1:]): track
            for key, track in state.tracks.items()
            if key.startswith(prefix)
        }

    def _evict(self, state: RoleState, step: int) -> None:
        def worth(key: str) -> tuple[bool, bool, int, int]:
            track = state.tracks[key]
            latest = track.latest.step if track.latest else -1
            is_fresh = latest > step - _STALE_STEPS
            return bool(track.while_firing), is_fresh, len(track.baseline), latest

        own = [key for key in state.tracks if key.startswith(self.name + _SEPARATOR)]
        for key in sorted(own, key=worth)[:-MAX_SERIES]:
            del state.tracks[key]


def _insert_late(track: Track, point: Observation) -> None:
    """A late record or evaluation mends the history, but is not judged."""
    if not track.while_firing or point.step < track.while_firing[0].step:
        others = [each for each in track.baseline if each.step != point.step]
        track.baseline = sorted([*others, point], key=lambda each: each.step)[-_KEPT_POINTS:]


def shift(name: SeriesName, detector: Detector, track: Track, series: int) -> Decline | None:
    """Test the latest points against the earlier ones, allowing for `series` such tests."""
    points = track.baseline
    if len(points) < detector.warm_up + detector.windows[0]:
        return None
    values = [point.value for point in points]
    threshold = math.sqrt(2 * math.log(series * _FALSE_ALARM_ODDS))
    for window in detector.windows:
        before, latest = values[:-window], values[-window:]
        if len(before) < detector.warm_up:
            break
        baseline = sum(before) / len(before)
        if not detector.matters(values[-1], baseline, 0.5):
            break  # Nearly every healthy step ends here.
        level = sum(latest) / window
        if not (detector.matters(level, baseline) and detector.matters(median(latest), baseline)):
            continue
        if detector.every_step and not all(detector.matters(each, baseline) for each in latest):
            continue
        is_streak = _streak_odds(before, latest, detector.sign) > series * _FALSE_ALARM_ODDS
        # A bare number may be a mean of any number of outcomes, unless it looks like a single one.
        unknown = 1.0 if len(set(values)) == 2 and set(values) <= {-1, 0, 1} else math.inf
        samples = fmean(point.independent_samples or unknown for point in points[-window:])
        if detector.scale == "log":
            before, latest = ([detector.scaled(x, None) for x in xs] for xs in (before, latest))
            change, floor = median(latest) - fmean(before), 0.3
        else:
            change, floor = abs(level - baseline), _sampling_noise(baseline, level, samples)
        noise = max(math.sqrt(scatter(before) / (len(before) - 1)), floor)
        error = noise * math.sqrt(1 / window + 1 / len(before))
        # The last factor allows for noise that is known from few points, as Student's t does.
        if is_streak or change > threshold * error * (1 + 2 / len(before)):
            changed = [n for n in range(-window, 0) if detector.matters(values[n], baseline)]
            return Decline(name, baseline, points[changed[0] :])
    return None


def _streak_odds(before: Sequence[float], latest: Sequence[float], sign: float) -> float:
    """The odds against the latest values all being among the worst, if their order were chance.

    This needs no estimate of the noise, which has to be a cautious one for a small slice.
    """
    mildest = min(sign * value for value in latest)
    as_bad, window = sum(sign * value >= mildest for value in before), len(latest)
    return math.comb(len(before) + window, window) / math.comb(as_bad + window, window)


def scatter(values: Sequence[float]) -> float:
    """The sum of squared deviations, taken between neighbours so that a drift adds little."""
    return sum((a - b) ** 2 for a, b in pairwise(values)) / 2


def _sampling_noise(baseline: float, level: float, samples: float) -> float:
    """A step's least noise if each outcome is one of two values, as most rewards are."""
    middle = (baseline + level) / 2
    variance = max(middle * (1 - middle), (baseline - level) ** 2 / 4)
    return math.sqrt(variance / samples)


def explain_decline(decline: Decline, summary: str, advice: str) -> Explanation:
    return Explanation(
        metric=decline.name.metric,
        value=decline.points[-1].value,
        baseline=decline.baseline,
        first_step=decline.points[0].step,
        summary=summary,
        advice=advice,
    )

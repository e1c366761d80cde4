"""The common kind of rule: it fires when the level of a metric changes, or passes a limit."""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from rlvitals_service.alerts import detectors, phrases
from rlvitals_service.alerts.detectors import recovery
from rlvitals_service.alerts.detectors.detector import Finding
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.rules.series_explanation import Advice, SeriesBreach, explain_breach
from rlvitals_service.alerts.rules.signals import Signal
from rlvitals_service.alerts.state import PooledStep, RoleState

_TRAINING_ROLES = ("trainer", "driver")  # One job's metrics are divided between these.
_FEW_STEPS = 5  # Too few to call their level usual, for a run that began past a limit.


class SignalReading(msgspec.Struct):
    """A signal that has a value at this step."""

    key: str
    signal: Signal
    track: Track
    point: Observation


@dataclass(frozen=True, kw_only=True)
class SeriesRule(StepRule[SeriesBreach]):
    """Fires when any of its signals changes.

    Attributes:
        title: What its messages call the metric.
        signals: The first with a value gives the alert's metric. One on another metric fires only
            if that first one has moved too. Their positions are stored, so only append.
        advice: What to do: a fixed text, or a function that chooses by the evidence.
        critical_from: The value from which it is critical, whatever `severity` says.
        is_diagnosed: Its alerts get their `cause` from the rollouts.
    """

    title: str
    signals: tuple[Signal, ...]
    advice: Advice = ""
    critical_from: float | None = None
    is_diagnosed: bool = False

    @cached_property
    def signals_by_key(self) -> dict[str, Signal]:
        """A key names the metric too, so that a rule edited to watch another starts afresh."""
        return {f"{self.name}:{n}:{each.metric.name}": each for n, each in enumerate(self.signals)}

    def watches(self, role: str, metric: str) -> bool:
        return any(signal.metric.name == metric for signal in self.signals)

    def detect(self, step: PooledStep, state: RoleState) -> SeriesBreach | None:
        if not (readings := self._read(step, state)):
            return None
        readings = [each for each in readings if not _is_idle(each)]
        readings = [rewound for each in readings if (rewound := _rewind(each))]
        for reading in readings:
            finding = detectors.detect(reading.signal.detector, reading.track, reading.point)
            if finding is None:
                continue
            main = readings[0]
            is_main_metric = reading.signal.metric.name == main.signal.metric.name
            if is_main_metric or _has_moved(main):
                state.findings[self.name] = (reading.key, finding)
                for each in readings:
                    each.track.start_firing(finding, each.point)
                    state.tracks[each.key] = each.track
                baseline = (
                    _baseline(finding, main.track) if is_main_metric else main.track.typical()
                )
                signal = reading.signal if is_main_metric else main.signal
                return SeriesBreach(signal, main.track, finding, baseline)
        for each in readings:
            each.track.add_healthy(each.signal.detector, each.point)
            if each.signal.metric.skips_zero and each.point.value:
                each.track.forget_leading_zeros()
        return None

    def explain(self, breach: SeriesBreach, evidence: Evidence) -> Explanation:
        metric = breach.signal.metric
        title = metric.name if metric.stands_in_for else self.title
        explanation = explain_breach(title, self.advice, breach, evidence)
        onset = explanation.first_step if breach.finding.onset is None else breach.finding.onset
        is_critical = self._is_critical(breach.track.while_firing[-1])
        return replace(explanation, first_step=onset, is_critical=is_critical)

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        points = {each.key: each.point for each in self._read(step, state)}
        if self.name not in state.findings:  # Another kind of rule had this name when it fired.
            return AlertUpdate("disabled")
        key, finding = state.findings[self.name]
        for other in points.keys() - {key}:
            state.tracks[other].add_firing(points[other])
        if (signal := self.signals_by_key.get(key)) is None:
            return AlertUpdate("disabled")
        metric, track, point = signal.metric.name, state.tracks[key], points.get(key)
        if track.is_abandoned:
            gap = f"{metric} then had no value for {track.absent} steps"
            return AlertUpdate("unreported", note=f"{gap}, so it is not known to have recovered.")
        if point is None:
            return None
        if track.latest and point.step <= track.latest.step:
            # While a late rank is still bad, the newer steps are calm only because they lack it.
            if recovery.shows(signal.detector, finding, point.value):
                track.calm_steps = 0
            return None
        if recovery.advance(signal.detector, track, finding, point):
            return AlertUpdate("recovered")
        if alert.severity != "critical" and metric == alert.metric and self._is_critical(point):
            note = f"It reached {phrases.value(metric, point.value)} at step {point.step}."
            return AlertUpdate(escalate=True, note=note)
        return None

    def review(self, step: PooledStep, state: RoleState, alert: Alert) -> SeriesBreach | None:
        fired, finding = state.findings[self.name]
        signals = self.signals_by_key
        keys = (key for key in (fired, *signals) if key in signals and key in state.tracks)
        key = next((key for key in keys if signals[key].metric.name == alert.metric), None)
        if key is None or not all(
            state.tracks[each].is_firing_at(step.number) for each in (key, fired)
        ):
            return None
        value = state.tracks[fired].while_firing[-1].value
        if not recovery.shows(signals[fired].detector, finding, value):
            return None
        return SeriesBreach(signals[key], state.tracks[key], finding, alert.baseline)

    def magnitude(self, breach: SeriesBreach) -> float | None:
        return breach.signal.detector.magnitude(
            breach.track.while_firing[-1].value, breach.baseline
        )

    def times_baseline(self, evidence: Evidence) -> float | None:
        """This rule's metric as a multiple of its usual level, for another rule's advice.

        It is read from whichever training role reports it, the alert's own role first.
        """
        step = evidence.step
        key, signal = next(iter(self.signals_by_key.items()))
        roles = _TRAINING_ROLES if step.role in _TRAINING_ROLES else (step.role,)
        for role in sorted(roles, key=lambda role: role != step.role):
            track = evidence.roles.get(role, RoleState()).tracks.get(key, Track())
            point = signal.metric.observe(step) if role == step.role else track.latest
            typical = track.typical(before_step=step.number)
            if point and point.step >= step.number - 1 and typical and typical > 0:
                return point.value / typical
        return None

    def _read(self, step: PooledStep, state: RoleState) -> list[SignalReading]:
        """The signals that have a value at this step. The others' tracks note its absence."""
        readings = []
        for key, signal in self.signals_by_key.items():
            track = state.tracks.get(key)
            if point := signal.metric.observe(step):
                track = track or state.tracks.setdefault(key, Track())
                readings.append(SignalReading(key, signal, track, point))
            if track and (point or not step.is_amendment):
                track.note_presence(point is not None)
        return readings

    def _is_critical(self, point: Observation) -> bool:
        return self.critical_from is not None and point.value >= self.critical_from


def _is_idle(reading: SignalReading) -> bool:
    """Whether it is a zero to skip. Zeros are the baseline only while there is nothing else."""
    if not reading.signal.metric.skips_zero or reading.point.value:
        return False
    return any(each.value for each in reading.track.baseline[-1:])


def _rewind(reading: SignalReading) -> SignalReading | None:
    """Take a track back to before a step that it has already seen. None if that is too long ago."""
    track, step, latest = reading.track, reading.point.step, reading.track.latest
    if latest is None or latest.step < step:
        return reading
    if latest.step > step:
        if not track.amend(reading.point):
            return None
        # A late rank's record is tried on a copy, which is kept only if it fires.
        track = msgspec.structs.replace(track)
    track.roll_back(step)
    return msgspec.structs.replace(reading, track=track)


def _baseline(finding: Finding, track: Track) -> float | None:
    """The level that a series moved from. One that passed a limit at once has none."""
    if finding.baseline is None and len(track.baseline) > _FEW_STEPS:
        return track.typical()
    return finding.baseline


def _has_moved(reading: SignalReading) -> bool:
    typical, detector = reading.track.typical(), reading.signal.detector
    return typical is not None and detector.matters(reading.point.value, typical, factor=0.25)

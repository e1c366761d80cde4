"""Saying how a series changed, and where."""

from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import NamedTuple

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors import sample_size
from rlvitals_service.alerts.detectors.detector import Finding
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.evidence import STEPS_COMPARED, Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules.base import Explanation
from rlvitals_service.alerts.rules.signals import Signal
from rlvitals_service.alerts.suspects import ASSUMED_SAMPLES

Advice = str | Callable[[Location, Evidence], str]


class SeriesBreach(NamedTuple):
    """`baseline` is the level that `signal` moved from, if there is one to speak of."""

    signal: Signal
    track: Track
    finding: Finding
    baseline: float | None

    def is_bad(self, point: Observation) -> bool:
        """Whether a step shows the change. With no baseline, any does unless far below a limit."""
        detector = self.signal.detector
        if self.baseline is not None:
            return detector.matters(point.value, self.baseline, factor=0.5)
        if detector.scale != "log" or detector.falling or detector.limit is None:
            return True
        return point.value > detector.clearly_healthy


def explain_breach(
    title: str, advice: Advice, breach: SeriesBreach, evidence: Evidence
) -> Explanation:
    signal, track, finding, baseline = breach
    metric, detector = signal.metric, signal.detector
    compared = _latest_bad_steps(breach)
    point = compared[-1]
    onset = next(filter(breach.is_bad, track.while_firing[-finding.window :]), point)
    evidence = replace(
        evidence,
        first_step=compared[0].step,
        last_step=point.step,
        baseline_steps=[] if baseline is None else [each.step for each in track.baseline],
    )
    samples = point.independent_samples and point.independent_samples * len(compared)
    if not samples and detector.scale == "share":
        per_step = sample_size.estimate(track.baseline, compared)
        samples = max(ASSUMED_SAMPLES, per_step * len(compared))
    location = metric.locate(evidence, metric.name, detector, samples)
    noun = "it" if baseline is None else "the fall" if detector.falling else "the rise"
    return Explanation(
        metric=metric.name,
        value=point.value,
        baseline=baseline,
        first_step=onset.step,
        summary=f"{_headline(title, breach, point)} {location.sentence(noun)}",
        advice=advice if isinstance(advice, str) else advice(location, evidence),
        suspects=location.as_labels(),
        is_harmless=bool(location.few_tokens and location.few_tokens.rest_is_steady),
    )


def _latest_bad_steps(breach: SeriesBreach) -> list[Observation]:
    """The last few of the latest unbroken run, so that an earlier fault's steps are left out."""
    newest_first = dropwhile(lambda each: not breach.is_bad(each), breach.track.while_firing[::-1])
    run = list(takewhile(breach.is_bad, newest_first))
    return run[:STEPS_COMPARED][::-1] or breach.track.while_firing[-1:]


def _headline(title: str, breach: SeriesBreach, point: Observation) -> str:
    metric, detector = breach.signal.metric.name, breach.signal.detector
    text = f"{title} {phrases.value(metric, point.value)} at step {point.step}"
    if breach.finding.shape == "level" and detector.limit is not None:
        side = "below" if detector.falling else "above"
        text += f", {side} the limit of {phrases.value(metric, detector.limit)}"
    if breach.baseline is not None:
        gradually = f"{'down' if detector.falling else 'up'} gradually from"
        words = gradually if breach.finding.shape in ("ramp", "creep") else "usually"
        text += f", {words} {phrases.value(metric, breach.baseline)}"
    return f"{text}."

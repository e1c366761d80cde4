"""Saying how a series changed, and where."""

from collections.abc import Callable
from dataclasses import replace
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


def explain_breach(
    title: str, advice: Advice, breach: SeriesBreach, evidence: Evidence
) -> Explanation:
    signal, track, finding, baseline = breach
    metric, detector, point = signal.metric, signal.detector, track.while_firing[-1]
    changed = [
        each
        for each in track.while_firing[-finding.window :]
        if baseline is None or detector.matters(each.value, baseline, factor=0.5)
    ] or [point]
    compared = changed[-STEPS_COMPARED:]
    healthy_steps = [each.step for each in track.baseline]
    evidence = replace(evidence, first_step=compared[0].step, baseline_steps=healthy_steps)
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
        first_step=changed[0].step,
        summary=f"{_headline(title, breach, point)} {location.sentence(noun)}",
        advice=advice if isinstance(advice, str) else advice(location, evidence),
        suspects=location.as_labels(),
    )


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

"""The rules on one slice, or one component of the reward, that fails while the others hold."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

from rlvitals.catalog import LENGTH_LABEL
from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.rules import mismatch, policy, rollouts
from rlvitals_service.alerts.rules.advice import for_slices
from rlvitals_service.alerts.rules.base import Explanation
from rlvitals_service.alerts.rules.parts import (
    Decline,
    ManySeriesRule,
    SeriesName,
    Tracks,
    explain_decline,
    shift,
)
from rlvitals_service.alerts.rules.signals import MASK_RATE, in_clusters_of
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.steps import EVAL_ROLE

_GROUP_SIZE = 8  # It is not reported. A prompt group's rollouts often have the same outcome.
_TOKENS_PER_SAMPLE = 1000
_TIMES_THE_OTHERS = 2.5

_RISES = Detector("share", min_change=0.2, min_ratio=2, windows=(3, 6, 12), warm_up=8)
_FALLS = replace(_RISES, scale="linear", falling=True, min_change=0.05, min_ratio=1.6)
# Components are often all or nothing, and trade off against each other for a few steps.
_COMPONENT_FALLS = replace(_FALLS, min_ratio=2.5, windows=(6, 12), every_step=True)
_SAMPLING_CHECKS = "Check its chat template, tokenisation and sampling settings."
_SLICED = {
    "invalid_fraction": (rollouts.INVALID_ROLLOUTS, _RISES, "Check its sandboxes and its judge."),
    "k3": (
        mismatch.K3,
        replace(_RISES, scale="log", min_change=0.005, min_ratio=5),
        _SAMPLING_CHECKS,
    ),
    MASK_RATE: (mismatch.MASK_RATE_RULE, _RISES, _SAMPLING_CHECKS),
    "truncated_fraction": (
        policy.TRUNCATION,
        replace(_RISES, min_change=0.4),
        "Read some of its responses, and check its stop tokens and length limit.",
    ),
    "reward": (policy.REWARD, _FALLS, "Check its environment, its reward function and its data."),
}
"""Each watched metric's own rule, and its slices' detector and advice. Causes come first."""


class SliceRule(ManySeriesRule):
    def read(self, step: PooledStep) -> Iterator[tuple[SeriesName, Observation]]:
        for metric in _SLICED if step.role != EVAL_ROLE else ():
            total = step.stats.get(metric)
            # Which responses fall in a length bucket changes with the policy.
            labels = [label for label in (total.by or ()) if label != LENGTH_LABEL] if total else []
            if not (total and total.by and labels) or total.mean is None:
                continue
            yield SeriesName(metric), Observation(step.number, total.mean)
            samples = in_clusters_of(_TOKENS_PER_SAMPLE if metric == MASK_RATE else _GROUP_SIZE)
            for label in labels:
                for value, part in total.by[label].items():
                    if value != UNLABELLED and (mean := part.mean) is not None:
                        point = Observation(step.number, mean, samples(part, step.stats))
                        yield SeriesName(metric, label, value), point

    def detector(self, name: SeriesName) -> Detector:
        return _SLICED[name.metric][1]

    def is_covered(self, name: SeriesName, step: int, state: RoleState) -> bool:
        """The total's alert names its own suspects, by a test that allows for heavy tails."""
        track = state.tracks.get(next(iter(_SLICED[name.metric][0].signals_by_key)))
        return track is not None and track.is_firing_at(step)

    def judge(self, name: SeriesName, tracks: Tracks) -> Decline | None:
        detector = self.detector(name)
        if not name.label or not (decline := shift(name, detector, tracks[name], len(tracks))):
            return None
        # A change that the total or the other slices show too is for the metric's own rule.
        total = _levels(tracks.get(SeriesName(name.metric), Track()), decline)
        if total and _SLICED[name.metric][0].signals[0].detector.matters(*total):
            return None
        others = [
            detector.sign * (levels[0] - levels[1])
            for other, track in tracks.items()
            if other[:2] == name[:2] and other != name and (levels := _levels(track, decline))
        ]
        change = abs(decline.level - decline.baseline)
        is_alone = others and change > _TIMES_THE_OTHERS * median(sorted(others)[:-1] or others)
        return decline if is_alone else None

    def explain(self, breach: list[Decline], evidence: Evidence) -> Explanation:
        first = _likeliest(breach)
        metric, label, _ = first.name
        values = [each.name.value for each in breach if each.name[:2] == (metric, label)]
        rule, _, advice = _SLICED[metric]
        others = [f"{label}={value}" for value in values if value != first.name.value]
        summary = f"{rule.title} {_change(first, f' in the slice {label}={first.name.value}')}"
        if others:
            summary += f" {phrases.listing('Also failing: the slice', others)}."
        if (total := evidence.step.stats.get(metric)) and total.mean is not None:
            summary += f" Over all slices it is {phrases.value(metric, total.mean)}."
        explanation = explain_decline(first, summary, for_slices(label, values) or advice)
        return replace(explanation, suspects=[{label: value} for value in values])


class ComponentRule(ManySeriesRule):
    def watches(self, role: str, metric: str) -> bool:
        return role != EVAL_ROLE and bool(policy.reward_components([metric]))

    def read(self, step: PooledStep) -> Iterator[tuple[SeriesName, Observation]]:
        if step.role == EVAL_ROLE:
            return
        names = policy.reward_components(step.stats)
        if len(names) == 1 and "reward" in step.stats:
            only, total = step.stats[names[0]].mean, step.stats["reward"].mean
            if only is not None and total is not None and abs(only - total) < 1e-6:
                return  # It is the reward itself.
        for name in names:
            if (mean := step.stats[name].mean) is not None:
                samples = in_clusters_of(_GROUP_SIZE)(step.stats[name], step.stats)
                yield SeriesName(name), Observation(step.number, mean, samples)

    def detector(self, name: SeriesName) -> Detector:
        return _COMPONENT_FALLS

    def judge(self, name: SeriesName, tracks: Tracks) -> Decline | None:
        return shift(name, _COMPONENT_FALLS, tracks[name], len(tracks))

    def explain(self, breach: list[Decline], evidence: Evidence) -> Explanation:
        first, *others = breach
        summary = f"{first.name.metric} {_change(first)}"
        if others:
            names = [each.name.metric for each in others]
            summary += f" {phrases.listing('Also down: the component', names)}."
        advice = "Check that reward function, and read whether responses now favour the others."
        return explain_decline(first, summary, advice)


def _levels(track: Track, decline: Decline) -> tuple[float, float] | None:
    """A series' mean during another's decline, and before it."""
    onset, points = decline.points[0].step, [*track.baseline, *track.while_firing]
    during = [point.value for point in points if point.step >= onset]
    before = [point.value for point in points if point.step < onset]
    return (fmean(during), fmean(before)) if during and before else None


def _likeliest(declines: Sequence[Decline]) -> Decline:
    """Of labels that overlap, the one that holds the fault shows the largest change."""
    same_metric = [each for each in declines if each.name.metric == declines[0].name.metric]
    return max(same_metric, key=lambda each: abs(each.level - each.baseline))


def _change(decline: Decline, where: str = "") -> str:
    metric, latest = decline.name.metric, decline.points[-1]
    now, usual = (phrases.value(metric, each) for each in (latest.value, decline.baseline))
    return f"{now}{where} at step {latest.step}, usually {usual}."


SLICE = SliceRule(name="slice")
REWARD_COMPONENT = ComponentRule(name="reward_component")

"""The rule on evaluation scores, which come seldom, and under names of the user's choosing."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from statistics import fmean

from rlvitals.catalog import COMPONENT_PREFIX
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.rules.base import Explanation
from rlvitals_service.alerts.rules.parts import (
    Decline,
    ManySeriesRule,
    SeriesName,
    Tracks,
    explain_decline,
    scatter,
)
from rlvitals_service.alerts.rules.policy import REWARD
from rlvitals_service.alerts.rules.signals import is_counted
from rlvitals_service.alerts.state import PooledStep
from rlvitals_service.steps import EVAL_ROLE


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({'|'.join(patterns)})(?![a-z])", re.IGNORECASE)


_HIGHER_IS_BETTER = _words(
    "acc|accuracy|scores?|rewards?|correct|correctness|success|solved?|resolved|pass|win_?rate",
    "f1|em|exact_match|precision|recall|bleu|rouge[a-z]*|(mean|avg|maj|best)@\\d+",
)
_LOWER_IS_BETTER = _words("error_rate|wer|cer|perplexity|ppl")
# A score's spread or cost, and scores whose direction is not known.
_NOT_A_SCORE = _words(
    "std|stderr|var|min|max|worst|count|num|len|length|tokens|turns|time|seconds|loss|kl|entropy",
    "penalty|rejected|chosen|toxicity|harm|harmful|attack|hack|hacking",
)
_TRAINERS_OWN = ("trl/", "verl/", "slime/", "areal/")  # Their scores are under `reward` as well.
_NAMES_AN_EVALUATION = re.compile("(eval|evaluation|val|valid|validation)[/_]", re.IGNORECASE)

_FALLS = Detector("linear", falling=True, min_change=0.03, min_ratio=1.15, sigmas=4.25)
_RISES = Detector("linear", min_change=0.03, min_ratio=1.15, sigmas=4.25)
_ASSUMED_PROBLEMS = 50
_ASSUMED_NOISE = 0.12  # Of the level, for a score that is not a share.
_PRIOR_POINTS = 2  # The assumed noise counts for as much as this many observed changes.
_WINDOWS = (1, 2, 3, 5)
_BEST_POINTS = 3
_REWARD_POINTS = 10


@lru_cache(maxsize=4096)
def _detector(metric: str) -> Detector | None:
    """None unless the name says that it is a score, and which way is better."""
    if metric.startswith(_TRAINERS_OWN) or _NOT_A_SCORE.search(metric):
        return None
    if _LOWER_IS_BETTER.search(metric):
        return _RISES
    return _FALLS if _HIGHER_IS_BETTER.search(metric) else None


def is_lower_better(score: str) -> bool:
    return _detector(score) is _RISES


class EvaluationRule(ManySeriesRule):
    calm_points = 1

    def watches(self, role: str, metric: str) -> bool:
        is_evaluation = role == EVAL_ROLE or _NAMES_AN_EVALUATION.match(metric)
        return bool(is_evaluation and _detector(metric))

    def read(self, step: PooledStep) -> Iterator[tuple[SeriesName, Observation]]:
        for metric, summary in step.stats.items():
            if not self.watches(step.role, metric):
                continue
            is_repeated = COMPONENT_PREFIX + metric in step.stats
            if summary.mean is not None and not is_repeated:
                problems = summary.count if is_counted(summary) else None
                yield SeriesName(metric), Observation(step.number, summary.mean, problems)

    def detector(self, name: SeriesName) -> Detector:
        return _detector(name.metric) or _FALLS

    def judge(self, name: SeriesName, tracks: Tracks) -> Decline | None:
        """Compare the latest points with the best stretch before them, so a slow fall shows too."""
        detector, points = self.detector(name), tracks[name].baseline
        values = [point.value for point in points]
        threshold = math.sqrt(detector.sigmas**2 + 2 * math.log(len(tracks)))
        for window in (each for each in _WINDOWS if each < len(values)):
            before, level = values[:-window], fmean(values[-window:])
            width = min(_BEST_POINTS, len(before))
            stretches = [fmean(before[n : n + width]) for n in range(len(before) - width + 1)]
            best = max(stretches) if detector.falling else min(stretches)
            if not all(detector.matters(value, best) for value in values[-window:]):
                continue
            assumed = _assumed_variance(best, level, points[-1].independent_samples)
            variance = (_PRIOR_POINTS * assumed + scatter(before)) / (
                _PRIOR_POINTS + len(before) - 1
            )
            if abs(best - level) > threshold * math.sqrt(variance * (1 / window + 1 / width)):
                first = len(values) - window
                while first > 1 and detector.matters(values[first - 1], best):
                    first -= 1
                return Decline(name, best, points[first:])
        return None

    def explain(self, breach: list[Decline], evidence: Evidence) -> Explanation:
        first, *others = breach
        metric, latest = first.name.metric, first.points[-1]
        now, best = (phrases.value(metric, each) for each in (latest.value, first.baseline))
        summary = f"Evaluation {metric} {now} at step {latest.step}, from {best} at its best."
        if others:
            names = [each.name.metric for each in others]
            summary += f" {phrases.listing('Also worse: the score', names)}."
        advice = "Check whether the evaluation changed, then read some of its responses."
        if rise := _reward_rise(evidence, latest.step):
            summary += f" {rise}"
            advice = (
                "Read some high-reward responses for reward hacking, and check for overfitting."
            )
        return explain_decline(first, summary, advice)


def _assumed_variance(best: float, level: float, problems: float | None) -> float:
    if min(best, level) >= 0 and max(best, level) <= 1:
        middle = (best + level) / 2
        return middle * (1 - middle) / (problems or _ASSUMED_PROBLEMS)
    return (_ASSUMED_NOISE * best) ** 2


def _reward_rise(evidence: Evidence, step: int) -> str | None:
    """A sentence on the training reward, if it clearly rose over the steps that are remembered."""
    for role, state in evidence.roles.items():
        track = state.tracks.get(next(iter(REWARD.signals_by_key))) if role != EVAL_ROLE else None
        points = [point for point in track.baseline if point.step <= step] if track else []
        if (width := min(_REWARD_POINTS, len(points) // 2)) < 2:
            continue
        values = [point.value for point in points]
        early, late = fmean(values[:width]), fmean(values[-width:])
        error = math.sqrt(2 * scatter(values) / (len(values) - 1) / width)
        if late - early > max(3 * error, 0.02 * abs(early)):
            levels = f"from {phrases.value('reward', early)} to {phrases.value('reward', late)}"
            return (
                f"Training reward rose {levels} over steps {points[0].step} to {points[-1].step}."
            )
    return None


EVALUATION = EvaluationRule(name="evaluation")

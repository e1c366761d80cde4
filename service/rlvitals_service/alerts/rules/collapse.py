"""The rule on a policy that has collapsed, or was dead from the start.

Any one sign of a policy can move a long way in a healthy run. Several that fail together need
little history, so this rule also works in a run's first steps.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.recovery import CALM_STEPS
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules import causes, update
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.steps import EVAL_ROLE

_REWARD, _ENTROPY, _LENGTH = "reward", "entropy", "response_length"
_TRUNCATED, _NO_ADVANTAGE = "truncated_fraction", "zero_advantage_fraction"
_GRAD_NORM = "grad_norm"
_OF_UPDATES = {_ENTROPY, _GRAD_NORM}
_TITLES = {
    _REWARD: "reward",
    _ENTROPY: "entropy",
    _LENGTH: "response length",
    _TRUNCATED: "truncated responses",
    _NO_ADVANTAGE: "rollouts that teach nothing",
    _GRAD_NORM: "gradient norm",
}

_KEPT_POINTS = 30
_CHANCE = 2e-4  # At most this likely may a streak of failing steps be, going by the run's history.
_LONGEST_STREAK = 8  # So many failing points are enough, however noisy or short the history.
_SPARSE_POINTS, _SPARSE_STEPS = 3, 20  # So are a few points that lie this many steps apart.
_DEAD_STEPS = 12
# A dead run may get lucky now and then: on this share of its steps, and by this much on average.
_STRAY_SHARE, _STRAY_REWARD = 0.2, 0.01
_LEAD_UP_STEPS = 10
_NEARLY_ALL = 0.95
_FEW_TOKENS = 8
_LARGE_APPROXKL = 0.03
_COLLAPSE_CHECKS = "Read some responses, and check the learning rate and the sampler."


class FailureSign(NamedTuple):
    """One way in which a policy fails.

    Attributes:
        family: Signs of one family say the same thing, so together they count as one.
        shows: Takes a value and its baseline.
        is_ambiguous: A policy that learns its task can show it too.
    """

    metric: str
    family: str
    shows: Callable[[float, float], bool]
    is_ambiguous: bool = False


_REWARD_FELL = FailureSign(_REWARD, "reward", lambda x, was: was - x > max(abs(was) / 2, 0.02))
_SIGNS = (
    _REWARD_FELL,
    FailureSign(_ENTROPY, "entropy", lambda x, was: x > max(4 * was, was + 0.5)),
    FailureSign(_ENTROPY, "entropy", lambda x, was: x < was / 20, is_ambiguous=True),
    FailureSign(_TRUNCATED, "length", lambda x, was: x > was + 0.4),
    FailureSign(_TRUNCATED, "length", lambda x, was: x > max(was + 0.15, _NEARLY_ALL)),
    FailureSign(_LENGTH, "length", lambda x, was: x < min(was / 8, _FEW_TOKENS)),
    FailureSign(_LENGTH, "length", lambda x, was: x < was / 4, is_ambiguous=True),
    FailureSign(_LENGTH, "length", lambda x, was: x > 3 * was, is_ambiguous=True),
    FailureSign(_NO_ADVANTAGE, "advantages", lambda x, was: x > max(was + 0.25, 0.65), True),
)


class CollapseBreach(NamedTuple):
    """`now` has the latest values of the failing metrics. A dead run has no `baselines`."""

    first_step: int
    now: Mapping[str, float]
    baselines: Mapping[str, float]


class Vitals:
    """The policy's recent steps: healthy ones in each track's `baseline`, then any failing ones."""

    def __init__(self, step: PooledStep, state: RoleState) -> None:
        self.step, self.now, self.tracks = step.number, dict[str, float](), dict[str, Track]()
        for metric in _TITLES:
            summary, key = step.stats.get(metric), f"collapse:{metric}"
            if summary and (mean := summary.mean) is not None:
                self.now[metric] = mean
                self.tracks[metric] = state.tracks.get(key) or state.tracks.setdefault(key, Track())
            elif track := state.tracks.get(key):
                self.tracks[metric] = track
        latest = max((t.latest.step for t in self.tracks.values() if t.latest), default=-1)
        if latest > self.step:  # A late record for an old step says nothing of the policy now.
            self.now = {}
        self.baselines = {
            metric: (fmean if metric == _REWARD else median)([p.value for p in track.baseline])
            for metric, track in self.tracks.items()
            if track.baseline
        }

    def signs(self, values: Mapping[str, float]) -> list[FailureSign]:
        known = [name for name in values if name in self.baselines and self.tracks[name].baseline]
        return [
            sign
            for sign in _SIGNS
            if sign.metric in known and sign.shows(values[sign.metric], self.baselines[sign.metric])
        ]

    def streak(self) -> dict[int, dict[str, float]]:
        """The values of the steps that are held out of the baseline, by step, in order."""
        steps: dict[int, dict[str, float]] = {}
        for metric, track in self.tracks.items():
            for point in track.while_firing:
                steps.setdefault(point.step, {})[metric] = point.value
        return dict(sorted(steps.items()))

    def series(self, metric: str) -> list[Observation]:
        track = self.tracks.get(metric)
        return [*track.baseline, *track.while_firing] if track else []

    def hold(self) -> None:
        """Add this step to the streak, in place of what it was before an amendment."""
        for metric, value in self.now.items():
            if (latest := self.tracks[metric].latest) and latest.step == self.step:
                self.tracks[metric].forget(self.step)
            held = self.tracks[metric].while_firing
            held.append(Observation(self.step, value))
            del held[:-_KEPT_POINTS]

    def release(self, from_step: int = 0) -> None:
        """End the streak. Its steps from this one on join the baseline."""
        for track in self.tracks.values():
            track.baseline += [point for point in track.while_firing if point.step >= from_step]
            del track.baseline[:-_KEPT_POINTS]
            track.while_firing = []


class CollapseRule(StepRule[CollapseBreach]):
    def watches(self, role: str, metric: str) -> bool:
        return role != EVAL_ROLE and metric in _TITLES

    def detect(self, step: PooledStep, state: RoleState) -> CollapseBreach | None:
        if step.role == EVAL_ROLE or not (vitals := Vitals(step, state)).now:
            return None
        vitals.hold()
        signs = vitals.signs(vitals.now)
        if _fail_together(signs):
            if not _is_lasting(vitals, signs):
                return None
            return _collapsed(vitals, signs, _onset(vitals, signs))
        if breach := _dead(vitals):
            return breach
        # A further update on the same rollouts reports too little to end a streak.
        if vitals.now.keys() - _OF_UPDATES or not vitals.tracks.keys() - _OF_UPDATES:
            vitals.release()
        return None

    def explain(self, breach: CollapseBreach, evidence: Evidence) -> Explanation:
        step, metric = evidence.step.number, next(iter(breach.now))
        if breach.baselines:
            changes = "; ".join(
                f"{_TITLES[name]} {phrases.value(name, value)}, "
                f"from {phrases.value(name, breach.baselines[name])}"
                for name, value in breach.now.items()
            )
            summary = f"The policy has collapsed since step {breach.first_step}. "
            summary += f"At step {step}: {changes}."
            advice = f"{_advise(evidence, breach.first_step)} Resume from the last good checkpoint."
        else:
            summary, advice = _explain_dead(breach, step)
        return Explanation(
            metric=metric,
            value=breach.now[metric],
            baseline=breach.baselines.get(metric),
            first_step=breach.first_step,
            summary=summary,
            advice=advice,
        )

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        if not (vitals := Vitals(step, state)).now:
            return None
        vitals.hold()
        streak = vitals.streak()
        latest = [number for number in streak if alert.metric in streak[number]][-CALM_STEPS:]
        if len(latest) < CALM_STEPS or latest[0] <= alert.step:
            return None
        if alert.baseline is None:  # A dead run lives once its reward moves.
            is_over = sum(streak[number][_REWARD] != alert.value for number in latest) > 1
        else:
            shown = [vitals.signs(streak[number]) for number in latest]
            is_over = not any(_REWARD_FELL in signs or _fail_together(signs) for signs in shown)
        if not is_over:
            return None
        vitals.release(latest[0])
        return AlertUpdate("recovered")

    def review(self, step: PooledStep, state: RoleState, alert: Alert) -> CollapseBreach | None:
        vitals = Vitals(step, state)
        if alert.metric not in vitals.now:
            return None
        if alert.baseline is None:
            now = {name: x for name, x in vitals.now.items() if _is_dead_level(name, x)}
            if not now or vitals.now[_REWARD] != alert.value:
                return None
            return CollapseBreach(alert.first_step, {_REWARD: vitals.now[_REWARD], **now}, {})
        signs = sorted(vitals.signs(vitals.now), key=lambda sign: sign.metric != alert.metric)
        if _fail_together(signs) and signs[0].metric == alert.metric:
            return _collapsed(vitals, signs, alert.first_step)
        return None


def _fail_together(signs: Sequence[FailureSign]) -> bool:
    """Two families must fail, and not in a way that has another explanation."""
    families = {sign.family for sign in signs}
    # A broken reward function gives the first. A task that is learnt gives the ambiguous signs.
    if len(families) < 2 or families == {"reward", "advantages"}:
        return False
    return not all(sign.is_ambiguous for sign in signs)


def _is_lasting(vitals: Vitals, signs: Sequence[FailureSign]) -> bool:
    """Whether the streak is too long for chance. Small batches often fail for a step or two."""
    steps = [n for n, values in vitals.streak().items() if _fail_together(vitals.signs(values))]
    if len(steps) >= _LONGEST_STREAK:
        return True
    if len(steps) >= _SPARSE_POINTS and steps[-1] - steps[0] >= _SPARSE_STEPS:
        return True

    def frequency(sign: FailureSign) -> float:
        points, baseline = vitals.tracks[sign.metric].baseline, vitals.baselines[sign.metric]
        return (sum(sign.shows(point.value, baseline) for point in points) + 1) / (len(points) + 2)

    # One hard prompt, answered with confidence, brings the ambiguous signs with its low reward.
    clear = [sign for sign in signs if not sign.is_ambiguous]
    # The rest are not independent, so the rarest counts in full and a third family for a little.
    discount = 4 if len({sign.family for sign in clear}) > 2 else 1
    shown = [vitals.signs(vitals.streak()[step]) for step in steps]
    return any(
        (frequency(sign) / discount) ** sum(sign in each for each in shown) < _CHANCE
        for sign in clear
    )


def _onset(vitals: Vitals, signs: Sequence[FailureSign]) -> int:
    """The streak's first step, or the first of the steps just before it that show any sign."""
    onset = next(step for step, values in vitals.streak().items() if vitals.signs(values))
    for sign in signs:
        for point in reversed(vitals.tracks[sign.metric].baseline):
            if not sign.shows(point.value, vitals.baselines[sign.metric]):
                break
            onset = min(onset, point.step)
    return onset


def _collapsed(vitals: Vitals, signs: Sequence[FailureSign], onset: int) -> CollapseBreach:
    now = {sign.metric: vitals.now[sign.metric] for sign in signs}
    return CollapseBreach(onset, now, {metric: vitals.baselines[metric] for metric in now})


def _advise(evidence: Evidence, onset: int) -> str:
    on_updates = _large_update(evidence, onset) or update.update_cause(evidence)
    if on_updates and (
        update.raised_learning_rate(evidence) or not causes.began_with_mismatch(evidence)
    ):
        return on_updates
    return " ".join(filter(None, (causes.followed_cause(evidence), _COLLAPSE_CHECKS)))


def _large_update(evidence: Evidence, onset: int) -> str | None:
    """Advice, if `approxkl` alerted as it began. A collapsed policy hardly moves any more."""
    points = [
        point
        for role in evidence.roles.values()  # A job's driver and its trainer each report a part.
        for key in update.APPROXKL.signals_by_key
        for point in role.tracks.get(key, Track()).while_firing
        if onset - _LEAD_UP_STEPS <= point.step <= onset
    ]
    peak = max(points, key=lambda point: point.value, default=None)
    if peak is None or peak.value < _LARGE_APPROXKL:
        return None
    fact = f"approxkl was {phrases.value('approxkl', peak.value)} at step {peak.step}"
    return f"It began with a large update, as {fact}: lower the learning rate."


def _dead(vitals: Vitals) -> CollapseBreach | None:
    """A reward that has hardly ever moved, with no gradient or with everything truncated."""
    rewards = vitals.series(_REWARD)
    if _REWARD not in vitals.now or len(rewards) > _KEPT_POINTS:
        return None
    reward = vitals.now[_REWARD]
    moves = [move for point in rewards if (move := abs(point.value - reward)) > 1e-9]
    if len(moves) > _STRAY_SHARE * len(rewards) or sum(moves) > _STRAY_REWARD * len(rewards):
        return None
    first, last = rewards[0].step, rewards[-1].step
    if len(rewards) > 1:
        interval = (last - first) / (len(rewards) - 1)
    else:  # A first point this early stands for the steps before it. Alone, only 0 is no accident.
        interval = last if last <= _DEAD_STEPS and not rewards[0].value else 1
    # It fires on the last point that comes in time.
    if last - first + 2 * interval <= _DEAD_STEPS + 1:
        return None
    now = {_REWARD: reward}
    for metric in (_TRUNCATED, _GRAD_NORM, _NO_ADVANTAGE):
        values = [point.value for point in vitals.series(metric) if point.step >= first]
        if values and _is_dead_level(metric, level := fmean(values)):
            now[metric] = level
    return CollapseBreach(first, now, {}) if len(now) > 1 else None


def _is_dead_level(metric: str, level: float) -> bool:
    if metric == _GRAD_NORM:
        return level < 1e-8
    return level >= {_TRUNCATED: _NEARLY_ALL, _NO_ADVANTAGE: 0.999}.get(metric, math.inf)


def _explain_dead(breach: CollapseBreach, step: int) -> tuple[str, str]:
    facts, reward = [], phrases.value(_REWARD, breach.now[_REWARD])
    if _TRUNCATED in breach.now:
        facts.append(f"{phrases.percent(breach.now[_TRUNCATED])} of responses are truncated")
    if _GRAD_NORM in breach.now:
        facts.append("the gradient is zero")
    elif _NO_ADVANTAGE in breach.now:
        facts.append("no rollout has an advantage")
    summary = (
        f"The run is learning nothing: reward is still {reward} "
        f"at step {step}, as at its start, and {' and '.join(facts)}."
    )
    if _TRUNCATED in breach.now:
        return summary, "Check the length limit and the stop tokens, then the reward function."
    return summary, "Score a good response and a bad one, and check that their rewards differ."


COLLAPSE = CollapseRule(name=causes.COLLAPSE_NAME, severity="critical")

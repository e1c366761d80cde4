"""The rule on NaN and infinite values, in any metric."""

from rlvitals_service.alerts.detectors.recovery import CALM_STEPS
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import BASELINE_STEPS, Track
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.alerts.suspects import locate_nonfinite

_NAMED_ON_A_TIE = "k3"  # One bad log-prob spoils many metrics alike, and this is the best known.
_KEY_PREFIX = "nonfinite:"
_SAME_TROUBLE_STEPS = 5
_OF_THE_UPDATE = ("grad_norm", "policy_loss", "loss")
# Trainers skip a lone bad update, and float16 loss scaling may skip 16 while it finds its scale.
_CRITICAL_LOST_STEPS = 20


class NonfiniteRule(StepRule[list[str]]):
    """Its breach is the metrics that have a non-finite value, led by the one that it is about.

    Each such metric has a track, whose anchor is the step at which it turned. One that turns later
    than the others gets an alert of its own, so that an old NaN hides nothing.
    """

    def detect(self, step: PooledStep, state: RoleState) -> list[str] | None:
        has_recovered = state.clean_steps >= CALM_STEPS
        if has_recovered and step.is_amendment and step.number in state.nonfinite_steps:
            return None  # A late record only shows the step's old trouble again.
        state.lost_steps = dict.fromkeys(state.lost_steps, 0)  # They may be an earlier launch's.
        turned_at = _advance(step, state)

        def order(name: str) -> tuple[int, int, bool, str]:
            return -turned_at[name], -step.stats[name].nonfinite, name != _NAMED_ON_A_TIE, name

        return sorted(turned_at, key=order) or None

    def explain(self, breach: list[str], evidence: Evidence) -> Explanation:
        step, stats = evidence.step.number, evidence.step.stats
        metric = breach[0]
        count, total = stats[metric].nonfinite, stats[metric].nonfinite + stats[metric].count
        text = f"{metric} is NaN or infinite in {count:,} of {total:,} values at step {step}."
        if len(breach) > 2:
            text += f" So are values of {len(breach) - 1} other metrics."
        elif len(breach) == 2:
            text += f" So are values of {breach[1]}."
        location = locate_nonfinite(evidence, metric)
        lost = _lost_updates(evidence.roles[evidence.step.role])
        return Explanation(
            metric=metric,
            value=count,
            baseline=0.0,
            first_step=step,
            summary=f"{text} {location.sentence('it')} {lost}".strip(),
            advice="Check for overflow in low precision, and for missing sampler log-probs.",
            suspects=location.as_labels(),
            is_critical=bool(lost),
        )

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        # The state of an older release has no tracks, and then nothing is known to be new.
        is_tracked = _KEY_PREFIX + alert.metric in state.tracks
        turned_at = _advance(step, state)
        if not is_tracked:
            for name in {alert.metric, *turned_at}:
                state.tracks[_KEY_PREFIX + name] = Track(anchor=Observation(alert.step, 0.0))
        elif max(turned_at.values(), default=0) > alert.step + _SAME_TROUBLE_STEPS:
            return AlertUpdate("superseded")
        if alert.severity != "critical" and (lost := _lost_updates(state)):
            return AlertUpdate(escalate=True, note=lost)
        return AlertUpdate("recovered") if state.clean_steps >= CALM_STEPS else None

    def review(self, step: PooledStep, state: RoleState, alert: Alert) -> list[str] | None:
        metrics = [name for name, summary in step.stats.items() if summary.nonfinite]
        metrics.sort(key=lambda name: name != alert.metric)
        return metrics if alert.metric in metrics else None


def _advance(step: PooledStep, state: RoleState) -> dict[str, int]:
    """Take in a step. For each metric with a non-finite value, give the step at which it turned."""
    turned_at = {}
    for name, summary in step.stats.items():
        if summary.nonfinite:
            track = state.tracks.setdefault(_KEY_PREFIX + name, Track())
            track.anchor = track.anchor or Observation(step.number, 0.0)
            turned_at[name] = track.anchor.step
    others = [number for number in state.nonfinite_steps if number != step.number]
    state.nonfinite_steps = [*others, step.number][-BASELINE_STEPS:] if turned_at else others
    _count_lost_steps(step, state)
    state.clean_steps = 0 if turned_at else state.clean_steps + (not step.is_amendment)
    if state.clean_steps == CALM_STEPS:
        for key in [key for key in state.tracks if key.startswith(_KEY_PREFIX)]:
            del state.tracks[key]
    return turned_at


def _count_lost_steps(step: PooledStep, state: RoleState) -> None:
    """A metric that was never finite may be a placeholder, which must not stop a job."""
    for name in _OF_THE_UPDATE:
        if (summary := step.stats.get(name)) is None:
            continue
        if summary.count:
            state.lost_steps[name] = 0
        elif summary.nonfinite and name in state.lost_steps and not step.is_amendment:
            state.lost_steps[name] += 1


def _lost_updates(state: RoleState) -> str:
    """A sentence if the updates have been lost for long enough to be critical, or else nothing."""
    for name, steps in state.lost_steps.items():
        if steps >= _CRITICAL_LOST_STEPS:
            return f"{name} has had no finite value for {steps} reported steps in a row."
    return ""


NONFINITE = NonfiniteRule(name="nonfinite")

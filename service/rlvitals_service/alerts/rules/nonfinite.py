"""The rule on NaN and infinite values, in any metric."""

from rlvitals_service.alerts.detectors.recovery import CALM_STEPS
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.alerts.suspects import locate_nonfinite

_NAMED_ON_A_TIE = "k3"  # One bad log-prob spoils many metrics alike, and this is the best known.


class NonfiniteRule(StepRule[list[str]]):
    """Its breach is the names of the metrics that have a non-finite value."""

    def detect(self, step: PooledStep, state: RoleState) -> list[str] | None:
        metrics = [name for name, summary in step.stats.items() if summary.nonfinite]
        state.clean_steps = 0 if metrics else state.clean_steps + (not step.is_amendment)
        return metrics or None

    def explain(self, breach: list[str], evidence: Evidence) -> Explanation:
        step, stats = evidence.step.number, evidence.step.stats
        metric = min(breach, key=lambda m: (-stats[m].nonfinite, m != _NAMED_ON_A_TIE, m))
        count, total = stats[metric].nonfinite, stats[metric].nonfinite + stats[metric].count
        text = f"{metric} is NaN or infinite in {count:,} of {total:,} values at step {step}."
        if len(breach) > 2:
            text += f" So are values of {len(breach) - 1} other metrics."
        location = locate_nonfinite(evidence, metric)
        return Explanation(
            metric=metric,
            value=count,
            baseline=0.0,
            first_step=step,
            summary=f"{text} {location.sentence('it')}",
            advice="Check for overflow in low precision, and for missing sampler log-probs.",
            suspects=location.as_labels(),
        )

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        self.detect(step, state)
        return AlertUpdate("recovered") if state.clean_steps >= CALM_STEPS else None


NONFINITE = NonfiniteRule(name="nonfinite")

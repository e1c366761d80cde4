"""What a rule is, and what it hands to the lifecycle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert, FirstReport, NamedCause, Resolution, Severity
from rlvitals_service.alerts.state import PooledStep, RoleState

BreachT = TypeVar("BreachT")


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What an alert says of some steps. The fields that `Alert` also has mean the same.

    Attributes:
        summary: What changed and where, in whole sentences. The message is this and `advice`.
        is_critical: It is critical, whatever its rule's severity.
        is_harmless: It does no harm, as when a few tokens account for it. If it comes back, its
            old alert fires again and nobody is told.
        is_expected: It follows from something that is no fault, so its severity is info.
    """

    metric: str
    value: float | None
    baseline: float | None
    first_step: int
    summary: str
    advice: str
    suspects: Sequence[dict[str, str]] = ()
    is_critical: bool = False
    is_harmless: bool = False
    is_expected: bool = False
    cause: NamedCause | None = None


@dataclass(frozen=True)
class AlertUpdate:
    """A change to a firing alert.

    Attributes:
        resolution: Why it ends, if it does. After "superseded", the same step goes to `detect`.
        escalate: It turns critical.
        note: A sentence to add to its message.
    """

    resolution: Resolution | None = None
    escalate: bool = False
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What every rule has, and a user may set.

    Attributes:
        role: The only role that it applies to.
        user_advice: From the config file, in place of the rule's own.
    """

    name: str
    severity: Severity = "warning"
    role: str | None = None
    user_advice: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepRule(Rule, ABC, Generic[BreachT]):
    """A rule on closed steps. Each step goes to `detect`, or to `follow` while its alert fires.

    Only `explain` may do I/O. The others run on every step, and keep what they must remember in
    `state`. An alert can end without `follow`, as on a relaunch. The next step goes to `detect`.
    """

    @abstractmethod
    def detect(self, step: PooledStep, state: RoleState) -> BreachT | None:
        """If the rule fires on this step, whatever `explain` needs to know of that."""

    @abstractmethod
    def explain(self, breach: BreachT, evidence: Evidence) -> Explanation:
        """Say what changed, where, and what to do. This may read the stored steps."""

    @abstractmethod
    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        """How this step changes the rule's firing alert, if it does."""

    def watches(self, role: str, metric: str) -> bool:
        """Whether it judges the level of this metric, as `import` and `backtest` report."""
        return False

    def review(self, step: PooledStep, state: RoleState, alert: Alert) -> BreachT | None:
        """The trouble as it stands after `follow`, for `explain` to judge afresh every few steps.

        None if this step does not show it. The alert then keeps what it last said.
        """
        return None

    def magnitude(self, breach: BreachT) -> float | None:
        """How bad a breach is, as a positive number. Ten times as much is told again."""
        return None


def new_alert(
    rule: Rule, explanation: Explanation, run: str, role: str, attempt: int, step: int, now: float
) -> Alert:
    severity: Severity = "info" if explanation.is_expected else rule.severity
    alert = Alert(
        run=run,
        role=role,
        attempt=attempt,
        rule=rule.name,
        metric=explanation.metric,
        severity="critical" if explanation.is_critical else severity,
        step=step,
        first_step=explanation.first_step,
        value=explanation.value,
        baseline=explanation.baseline,
        message=word_message(
            explanation.summary, explanation.cause, rule.user_advice or explanation.advice
        ),
        cause=explanation.cause.cause if explanation.cause else None,
        suspects=list(explanation.suspects),
        fired_at=now,
    )
    alert.initial = FirstReport(alert.severity, alert.message, alert.suspects)
    return alert


def word_message(summary: str, named: NamedCause | None, advice: str) -> str:
    """Without advice, the message ends with the cause's own fix."""
    found = f"Cause: {named.cause}. {named.evidence} {advice or named.fix}" if named else advice
    return f"{summary.strip()} {found}".strip()

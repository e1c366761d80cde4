"""Advice on a symptom, which points at what came before it and not at its own usual suspects."""

from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import RELATED_STEPS, Alert
from rlvitals_service.alerts.rules import update
from rlvitals_service.alerts.rules.series_explanation import Advice

COLLAPSE_NAME = "collapse"
OF_POLICY = ("entropy", "response_length", "truncation")
_OF_UPDATES = (update.APPROXKL.name, update.CLIPFRAC.name, "grad_norm")
_OF_SAMPLERS = ("mask_rate", "zero_weight", "k3", "abs_log_ratio")


def unless_a_symptom(advice: Advice, also_of: tuple[str, ...] = ()) -> Advice:
    """`advice`, unless the updates have grown, the policy has collapsed, or it follows a cause.

    Args:
        also_of: Rules that can be its cause, besides those on the samplers and the updates.
    """
    return lambda location, evidence: (
        update.update_cause(evidence)
        or _part_of_collapse(evidence)
        or followed_cause(evidence)
        or _followed(_first_cause(evidence, also_of), "change")
        or (advice if isinstance(advice, str) else advice(location, evidence))
    )


def followed_cause(evidence: Evidence) -> str | None:
    """Advice, if an alert on the samplers or the updates came shortly before."""
    return _followed(_first_cause(evidence, _OF_UPDATES + _OF_SAMPLERS), "rise")


def followed_updates(evidence: Evidence) -> str | None:
    """Advice on a mismatch, if updates that were too large alerted first. Their effect lingers."""
    cause = _first_cause(evidence, _OF_UPDATES + _OF_SAMPLERS)
    is_earlier = cause and cause.rule in _OF_UPDATES and cause.step < _fired_step(evidence)
    return _followed(cause, "rise") if is_earlier else None


def began_with_mismatch(evidence: Evidence) -> bool:
    """Whether a mismatch with the sampler began before any update was too large."""
    cause = _first_cause(evidence, _OF_UPDATES + _OF_SAMPLERS)
    return cause is not None and cause.rule in _OF_SAMPLERS


def _first_cause(evidence: Evidence, rules: tuple[str, ...]) -> Alert | None:
    """Of these rules' alerts that fired shortly before, the one that began first."""
    fired = _fired_step(evidence)
    causes = [
        alert
        for alert in evidence.alerts
        if alert.rule in rules and 0 <= fired - alert.step <= RELATED_STEPS
    ]
    # A large update opens a gap to the samplers at once, so it wins a tie.
    return min(causes, key=lambda each: (each.first_step, each.rule in _OF_SAMPLERS), default=None)


def _fired_step(evidence: Evidence) -> int:
    return evidence.step.number if evidence.fired_step is None else evidence.fired_step


def _followed(cause: Alert | None, noun: str) -> str | None:
    if cause is None:
        return None
    return f"It followed a {noun} in {cause.metric} from step {cause.first_step}: start there."


def _part_of_collapse(evidence: Evidence) -> str | None:
    for alert in evidence.alerts:
        # A run that was dead from the start has no baseline, and never collapsed.
        if alert.rule == COLLAPSE_NAME and alert.state == "firing" and alert.baseline is not None:
            return f"The whole policy has collapsed since step {alert.first_step}: start there."
    return None

"""What is known of an incident's cause, said no more surely than the evidence allows."""

from collections.abc import Sequence

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.blocks import AMBIGUOUS_CAUSES
from rlvitals_service.alerts.incidents import is_liveness
from rlvitals_service.alerts.learning_rate import LearningRateJump
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules import SAMPLER_RULES
from rlvitals_service.overview.story.model import StoryCause

_MOST_NAMED = 4


def diagnosis_of(lead: Alert, alerts: Sequence[Alert]) -> Alert | None:
    """The alert whose diagnosis is the cause. As in a notification, the sampler must lead."""
    diagnosed = (each for each in (lead, *alerts) if each.cause)
    return next(diagnosed, None) if lead.rule in SAMPLER_RULES else None


def explain(
    lead: Alert,
    alerts: Sequence[Alert],
    changed_before: Sequence[str],
    jump: LearningRateJump | None = None,
) -> StoryCause:
    """`changed_before` has the settings that a relaunch changed shortly before the trouble."""
    if diagnosed := diagnosis_of(lead, alerts):
        return _from_diagnosis(diagnosed)
    sentences = ["Not established."]
    if jump:
        sentences = [
            f"Possibly the learning rate. It rose from {jump.before:.3g} to {jump.after:.3g} "
            f"by step {jump.step}, and {lead.rule} fired at step {lead.step}."
        ]
    if is_liveness(lead):
        sentences.append("The sidecar can't see into the job, so its log may say more.")
    elif len(alerts) > 1:
        sentences.append(_likeliest_origin(lead, alerts))
    if places := _places(lead):
        sentences.append(f"{lead.rule} points to {places}, which says where, but not why.")
    if changed_before:
        sentences.append(f"It began soon after a relaunch that changed {_few(changed_before)}.")
    if fitted := next((each.cause for each in alerts if each.cause), None):
        sentences.append(f"The rollouts fit the cause {fitted}, which may be a symptom.")
    if jump:
        return StoryCause("possible", " ".join(sentences))
    if len(sentences) == 1:
        sentences.append("The alert says what to check.")
    return StoryCause("located" if places else "unknown", " ".join(sentences))


def split_message(message: str, cause: str | None) -> tuple[str, str | None]:
    """An alert's own words, and then the evidence and fix of its diagnosis, if it has one."""
    own, found, detail = message.partition(f" Cause: {cause}. ")
    return (own, detail) if cause and found else (message, None)


def _from_diagnosis(alert: Alert) -> StoryCause:
    name, detail = alert.cause, split_message(alert.message, alert.cause)[1]
    if name in AMBIGUOUS_CAUSES:
        summary = (
            f"Possibly {name}. The rollouts fit that, but different weights and a different "
            "prompt can look alike, and a small gap may be normal."
        )
        return StoryCause("possible", summary, name, detail)
    return StoryCause("diagnosed", f"Diagnosed from the rollouts: {name}.", name, detail)


def _likeliest_origin(lead: Alert, alerts: Sequence[Alert]) -> str:
    first = min(alerts, key=lambda each: each.step)
    although = f", although {first.rule} fired first" if first.step < lead.step else ""
    return (
        f"Of the {len(alerts)} alerts, {lead.rule} most likely led to the rest{although}. "
        "That is inferred from what usually causes what."
    )


def _places(alert: Alert) -> str:
    """Its suspect ranks and slices. A criterion is how tokens were rejected, and not a place."""
    names = [
        " ".join(f"{label} {value}" for label, value in suspect.items())
        for suspect in alert.suspects
        if "criterion" not in suspect
    ]
    return _few(names) if names else ""


def _few(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return phrases.joined(names)

"""An incident's alerts, and the relaunches around them, in the order in which they happened."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rlvitals_service.alerts import earlier_launch, learning_rate, phrases
from rlvitals_service.alerts.earlier_launch import StoredLaunch
from rlvitals_service.alerts.incidents import is_liveness
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.wording import AT_END_OF_FILE, ENDINGS
from rlvitals_service.overview.differences import Difference, Relaunch
from rlvitals_service.overview.story.cause import split_message
from rlvitals_service.overview.story.model import StoryEvent
from rlvitals_service.steps import EVAL_ROLE

_MOST_RELAUNCHES = 4
_MOST_CHANGES = 8
_LONGEST_VALUE = 120


class StoryTimeline(NamedTuple):
    """An incident's events.

    Attributes:
        changed_before: The settings that a relaunch changed shortly before the first alert.
        relaunched_from: The first step of the launch that followed the incident, if any did.
    """

    events: list[StoryEvent]
    changed_before: list[str]
    relaunched_from: int | None


def build(
    lead: Alert,
    alerts: Sequence[Alert],
    diagnosed: Alert | None,
    launches: Sequence[StoredLaunch],
    relaunches: Sequence[Relaunch],
    first_drawn: int,
    jump: learning_rate.LearningRateJump | None,
) -> StoryTimeline:
    """Steps repeat after a rollback, so the order is by launch and only then by step.

    Args:
        diagnosed: The alert whose diagnosis is the story's cause.
        launches: Those of the lead's role that have ended a step, oldest first.
        relaunches: What the run's launches changed in their configs.
        jump: The rise of the learning rate that came just before the lead, if one did.
    """
    places = {alert.id: _place(alert, lead.role, launches) for alert in alerts}
    ordered = sorted(alerts, key=lambda a: (places[a.id], a.step, a.id != lead.id, a.first_step))
    cause = diagnosed.cause if diagnosed else None
    said: set[str] = set()
    endings_differ = len(set(map(ending, alerts))) > 1  # Otherwise the story's status says it.
    keyed = [
        (places[alert.id], 1, _alert_event(alert, lead, cause, said, endings_differ))
        for alert in ordered
    ]

    if jump:
        # A rise that was reported late still happened before the lead.
        earlier = sum(
            (places[a.id], a.step) < (places[lead.id], min(jump.step, lead.step)) for a in ordered
        )
        keyed.insert(earlier, (places[lead.id], 1, _jump_event(jump)))

    first, last = min(places.values()), max(places.values())
    # The launch in which it began is part of the story only if it began soon after that launch.
    began_soon = first > 0 and launches[first].resume_step >= first_drawn
    told = list(range(first if began_soon else first + 1, last + 1))
    later = [n for n in range(last + 1, len(launches)) if _answers(launches, n, alerts)]
    for place in (told + later)[:_MOST_RELAUNCHES]:
        keyed.append((place, 0, _relaunch_event(launches, place, lead.role, relaunches)))

    events = [event for _, _, event in sorted(keyed, key=lambda each: each[:2])]
    ended_it = [n for n in later if not _outlives(alerts, launches[n])]
    changes = (
        _changes(launches[first - 1], launches[first], lead.role, relaunches)
        if began_soon
        else None
    )
    return StoryTimeline(
        events,
        changed_before=[each.key for each in changes or () if not each.incidental],
        relaunched_from=int(launches[ended_it[0]].resume_step) if ended_it else None,
    )


def ending(alert: Alert) -> str:
    """How an alert stands, as a phrase."""
    if alert.imported and (alert.state == "firing" or alert.resolution == "finished"):
        return AT_END_OF_FILE
    if alert.state == "firing":
        return "still firing"
    recovered = "" if alert.resolved_step is None else f" at step {alert.resolved_step}"
    return ENDINGS.get(alert.resolution or "", f"recovered{recovered}")


def _place(alert: Alert, role: str, launches: Sequence[StoredLaunch]) -> int:
    """The index of the launch during which it fired."""
    if alert.role == role and (own := earlier_launch.fired_on(alert, launches)):
        return launches.index(own)
    return max(0, sum(each.resumed_at <= alert.fired_at for each in launches) - 1)


def _answers(launches: Sequence[StoredLaunch], place: int, alerts: Sequence[Alert]) -> bool:
    """Whether a later launch went back to before the alerts, or followed a troubled one."""
    before, launch = launches[place - 1], launches[place]
    goes_back = launch.resume_step <= max(each.step for each in alerts) <= before.last_step
    return goes_back or any(
        each.resolved_at is None
        or (each.resolved_at >= before.heard_at and (is_liveness(each) or not each.resolved_step))
        or each.resolved_at >= launch.resumed_at
        for each in alerts
    )


def _outlives(alerts: Sequence[Alert], launch: StoredLaunch) -> bool:
    """Whether the trouble went on in a launch. Its steps are then the incident's own."""
    return any(
        not is_liveness(each)
        and (each.state == "firing" or each.resolution in ("recovered", "finished"))
        and (each.resolved_at is None or each.resolved_at > launch.resumed_at)
        for each in alerts
    )


def _alert_event(
    alert: Alert, lead: Alert, cause: str | None, said: set[str], says_ending: bool
) -> StoryEvent:
    """`said` has the sentences of the events before it, and gains this one's."""
    opening, *rest = _sentences(alert.initial.message if alert.initial else alert.message, cause)
    # Alerts often share their advice, which is given once.
    kept = [each for each in rest if each not in said or _has_own_figure(each)]
    said.update([opening, *rest])
    news = [each for each in _sentences(alert.message, cause) if each not in said]
    said.update(news)
    facts = []
    if alert.first_step < alert.step and not is_liveness(alert):
        facts.append(f"It dates from step {alert.first_step}.")
    if alert.escalated:
        facts.append("It began as a warning.")
    if alert.recurrences:
        facts.append(f"It fired {alert.recurrences + 1:,} times.")
    if says_ending:
        stands = ending(alert)
        facts.append(f"{stands[0].upper()}{stands[1:]}.")
    later = f"Later: {' '.join(news)}" if news else ""
    return StoryEvent(
        step=max(0, alert.step),
        title=alert.rule if alert.role == lead.role else f"{alert.rule} ({alert.role})",
        text=" ".join([opening, *kept]),
        notes=[note for note in (later, " ".join(facts)) if note],
        alert=alert.id,
        severity=alert.highest_severity,
    )


def _has_own_figure(sentence: str) -> bool:
    """A multiple of a usual level is about another metric, which advice cites."""
    return any(map(str.isdigit, sentence)) and phrases.TIMES_USUAL not in sentence


def _jump_event(jump: learning_rate.LearningRateJump) -> StoryEvent:
    text = f"The learning rate rose from {jump.before:.3g} to {jump.after:.3g}"
    if jump.step > jump.previous_step + 1:
        text += f", at some step after {jump.previous_step}"
    return StoryEvent(step=jump.step, title=learning_rate.METRIC, text=f"{text}.", notes=[])


def _sentences(message: str, cause: str | None) -> list[str]:
    """Without the diagnosis that is the story's `cause`, which is told once, in its own place."""
    return re.split(r"(?<=\.) ", split_message(message, cause)[0])


def _relaunch_event(
    launches: Sequence[StoredLaunch], place: int, role: str, relaunches: Sequence[Relaunch]
) -> StoryEvent:
    before, launch = launches[place - 1], launches[place]
    step = int(launch.resume_step)
    sentences = [f"The run went on from here, having reached step {before.last_step}."]
    changes = _changes(before, launch, role, relaunches)
    settings = [each for each in changes or () if not each.incidental]
    if changes is None:
        sentences.append("No configs were recorded to compare.")
    elif not settings:
        aside = ", names and output paths aside" if changes else ""
        sentences.append(f"No recorded setting changed{aside}.")
    else:
        sentences.append("It changed:")
    notes = [
        f"{each.key} from {_value(each.values[0])} to {_value(each.values[1])}"
        for each in settings[:_MOST_CHANGES]
    ]
    if unlisted := len(settings) - len(notes):
        notes.append(f"and {unlisted:,} more, which the run's Config tab lists")
    return StoryEvent(step=step, title="relaunch", text=" ".join(sentences), notes=notes)


def _changes(
    before: StoredLaunch, launch: StoredLaunch, role: str, relaunches: Sequence[Relaunch]
) -> list[Difference] | None:
    """From the role's own config, or else from that of a role that was relaunched with it."""
    starts = {(role, sender.attempt, sender.began) for sender in launch.senders}
    own = [each for each in relaunches if (each.role, each.attempt, each.began) in starts]
    beside = [
        each
        for each in relaunches
        if each.role not in (role, EVAL_ROLE)
        and before.resumed_at < each.began <= launch.resumed_at
    ]
    return next((each.changes for each in own + beside), None)


def _value(text: str | None) -> str:
    if text is None:
        return "(not set)"
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"

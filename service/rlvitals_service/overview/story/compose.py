"""Gathering an incident's story from the store."""

import math
import shlex
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from urllib.parse import quote, urlencode

from rlvitals.text import plain
from rlvitals_service.alerts import earlier_launch, last_good, learning_rate, storage
from rlvitals_service.alerts.incidents import is_about_speed, is_liveness
from rlvitals_service.alerts.model import SEVERITIES, Alert, Severity
from rlvitals_service.alerts.related import RoleMetric
from rlvitals_service.alerts.window import WindowedAlert, with_windows
from rlvitals_service.overview import differences
from rlvitals_service.overview.story import cause, markdown, timeline
from rlvitals_service.overview.story.figures import FigureReader
from rlvitals_service.overview.story.model import Story, StoryRollouts
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store import configs, metric_names, streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

_MOST_METRICS = 6
_TRAINING_ROLES = ("trainer", "driver")
# Reward says whether any trouble did harm. The others stand in where alerts name no metric.
_ALWAYS_SHOWN = ("reward",)
_SHOWN_FOR_LIVENESS = ("reward", "response_length", "rejection_fraction", "k3")

Roles = Mapping[str, streams.Stream]


def story_of(tx: Transaction, alert_id: int, link_base: str) -> Story | None:
    """The story of an alert's incident. None if there is no such alert."""
    if (asked := storage.get(tx, alert_id)) is None:
        return None
    run = asked.run
    alerts = with_windows(tx, [a for a in storage.load(tx, run) if a.incident == asked.incident])
    lead = next((each for each in reversed(alerts) if each.leads), alerts[0])
    roles = {stream.role: stream for stream in streams.of_run(tx, run)}
    first_step = min(each.window.drawn.first for each in alerts)

    launches = earlier_launch.launches_of(tx, roles[lead.role])
    reader = FigureReader(tx, roles, lead.window.earlier)
    jump = learning_rate.jump_before(tx, lead, reader.launch_of(lead.role))
    told = timeline.build(
        lead,
        alerts,
        cause.diagnosis_of(lead, alerts),
        [each for each in launches if math.isfinite(each.resume_step)],
        differences.relaunches(configs.history(tx, run)),
        first_step,
        jump,
    )
    sources = _metrics(lead, alerts, roles, shows_lr=jump is not None)
    periods = reader.periods(sources[0], lead, alerts, told.relaunched_from) if sources else []
    reached = max(first_step, reader.last_step(lead.role), *(each.step for each in alerts))
    severity = max((each.highest_severity for each in alerts), key=SEVERITIES.index)
    saved = last_good.checkpoint_of(tx, lead)
    story = Story(
        incident=lead.incident,
        run=run,
        lead=lead.id,
        title=f"{_headline_word(alerts, severity)}: {lead.rule} on {run} ({lead.role})",
        severity=severity,
        status=_status(lead, alerts),
        events=told.events,
        cause=cause.explain(lead, alerts, told.changed_before, jump),
        first_step=first_step,
        last_step=min(reached, max(each.window.drawn.last for each in alerts)),
        periods=periods,
        metrics=[reader.metric(each, periods) for each in sources],
        last_good_step=lead.last_good_step,
        checkpoint=saved.path if saved else None,
        checkpoint_step=saved.step if saved else None,
        way_back=_way_back(lead, saved.step if saved else None),
        rollouts=_rollouts(tx, [lead, *alerts], roles, link_base),
        worst=[each.id for each in lead.worst],
        link=_link(link_base, lead, "incident"),
    )
    story.markdown = markdown.write(story)
    return story


def _headline_word(alerts: Sequence[Alert], severity: Severity) -> str:
    """Its severity, unless the trouble is over."""
    if any(each.resolution in (None, "finished", "stopped") for each in alerts):
        return severity.capitalize()
    has_recovered = all(each.resolution in ("recovered", "superseded") for each in alerts)
    return "Resolved" if has_recovered else "Ended"


def _status(lead: Alert, alerts: Sequence[Alert]) -> str:
    fired_at = datetime.fromtimestamp(min(each.fired_at for each in alerts), timezone.utc)
    when = "found in an imported file" if lead.imported else f"raised {fired_at:%Y-%m-%d %H:%M} UTC"
    count = "1 alert" if len(alerts) == 1 else f"{len(alerts)} alerts"
    # The alert that lasted longest says how the whole stands.
    last = max(alerts, key=lambda each: (each.resolved_at or math.inf, each.resolved_step or 0))
    return f"Incident {lead.incident}, with {count}, {when}. Status: {timeline.ending(last)}."


def _way_back(lead: Alert, checkpoint_step: int | None) -> str:
    if is_about_speed(lead):
        return "Slow steps do no harm to the model, so there is nothing to roll back."
    if (last_good_step := lead.last_good_step) is None:
        return "No step is known to be good."
    if checkpoint_step is None:
        return f"Last good step: {last_good_step}. No checkpoint from before then is on record."
    return f"Last good step: {last_good_step}. Last good checkpoint, from step {checkpoint_step}:"


def _training_roles(alert: Alert) -> list[str]:
    """Its own role, and those that hold the rest of the same job's metrics and rollouts."""
    is_shared = alert.role in (*_TRAINING_ROLES, EVAL_ROLE)
    return [alert.role, *(_TRAINING_ROLES if is_shared else ())]


def _metrics(
    lead: WindowedAlert, alerts: Sequence[Alert], roles: Roles, *, shows_lr: bool
) -> list[RoleMetric]:
    """The lead's and those that are always wanted. Then the other alerts', and related ones."""
    readable = {role: metric_names.readable(stream) for role, stream in roles.items()}

    def held(metric: str) -> list[RoleMetric]:
        holders = (role for role in _training_roles(lead) if metric in readable.get(role, ()))
        return [RoleMetric(role, metric) for role in holders][:1]

    own = [RoleMetric(each.role, each.metric) for each in (lead, *alerts) if not is_liveness(each)]
    usual = _SHOWN_FOR_LIVENESS if is_liveness(lead) else _ALWAYS_SHOWN
    wanted = [learning_rate.METRIC, *usual] if shows_lr else usual
    always = [each for metric in wanted for each in held(metric)]
    found = [*own[:1], *always, *own[1:], *lead.window.related]
    known = [each for each in dict.fromkeys(found) if each.metric in readable.get(each.role, ())]
    return known[:_MOST_METRICS]


def _rollouts(
    tx: Transaction, alerts: Sequence[WindowedAlert], roles: Roles, link_base: str
) -> StoryRollouts | None:
    """Those of the first alert that has any, in the steps that its own link opens."""
    for alert in alerts:
        focus = alert.window.focus
        for role in filter(roles.__contains__, _training_roles(alert)):
            earlier = alert.window.earlier.get(role)
            selector = (earlier.attempt, earlier.launch) if earlier else ()
            window = Window(roles[role].id, focus.first, focus.last, *selector)
            if steps := reading.steps(tx, window):
                command = None if earlier else _diagnose_command(roles[role], steps[0], steps[-1])
                link = _link(link_base, alert, "rollouts")
                return StoryRollouts(alert.id, steps[0], steps[-1], link, command)
    return None


def _diagnose_command(stream: streams.Stream, first: int, last: int) -> str | None:
    """None if a name has control characters, which the Markdown would not keep."""
    options = ["--from", str(first), "--to", str(last), "--role", stream.role]
    run = ["--", stream.run] if stream.run.startswith("-") else [stream.run]
    command = shlex.join(["rlvitals", "diagnose", *options, *run])
    return command if plain(command) == command else None


def _link(base: str, alert: Alert, view: str) -> str:
    return f"{base}/?{urlencode({'run': alert.run, 'alert': alert.id, view: 1}, quote_via=quote)}"

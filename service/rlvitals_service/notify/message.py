"""A notification as plain text. Each receiver escapes it for its own markup.

A line break in a name becomes a space, so that it can't pass for a line of the notification.
"""

from rlvitals.text import plain
from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.alerts.rules import SAMPLER_RULES
from rlvitals_service.alerts.wording import ENDINGS, REASONS, way_back

_MAX_CHARACTERS = 3000
_UNMENDED = ("finished", "stopped")


def headline(notification: Notification) -> str:
    """Such as "Critical: mask_rate on my-run (trainer)"."""
    word = "Resolved" if notification.state == "resolved" else notification.severity.capitalize()
    if notification.state == "resolved" and any(
        a.resolution in _UNMENDED for a in notification.alerts
    ):
        word = "Ended"
    lead = notification.alerts[0]
    title = f"{word}: {lead.rule} on {lead.run} ({lead.role})"
    return plain(f"{title}, cause: {cause}" if (cause := cause_of(notification)) else title)


def cause_of(notification: Notification) -> str | None:
    """The cause of the incident's mismatch, unless something else leads the incident."""
    lead = notification.alerts[0]
    if lead.rule not in SAMPLER_RULES:
        return None
    return next((a.cause for a in notification.alerts if a.cause and a.severity != "info"), None)


def details(notification: Notification) -> str:
    """A line for each of the incident's alerts, the leading one first."""
    lead = notification.alerts[0]
    lines = [_line(alert) for alert in notification.alerts]
    if notification.reason:
        lines.insert(0, REASONS[notification.reason])
    if notification.state == "firing" and lead.worst:
        lines.append(f"Worst sequences: {', '.join(str(each.id) for each in lead.worst)}")
    is_unmended = any(alert.resolution in (None, *_UNMENDED) for alert in notification.alerts)
    if lead.last_good_step is not None and is_unmended:
        lines.append(way_back(lead.last_good_step, lead.checkpoint))
    text = "\n".join(map(plain, lines))
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 1]}…"


def _line(alert: Alert) -> str:
    if alert.state == "firing":
        return alert.message
    ending = ENDINGS.get(alert.resolution or "", "recovered").capitalize()
    step = "" if alert.resolved_step is None else f" at step {alert.resolved_step}"
    return f"{ending}{step}. It was: {alert.message}"

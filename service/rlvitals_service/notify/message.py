"""A notification as plain text. Each receiver escapes it for its own markup.

A line break in a name becomes a space, so that it can't pass for a line of the notification.
"""

from rlvitals.text import plain
from rlvitals_service.alerts.model import Notification
from rlvitals_service.alerts.phrases import ENDINGS

_MAX_CHARACTERS = 3000


def headline(notification: Notification) -> str:
    """Such as "Critical: mask_rate on my-run (trainer)"."""
    word = "Resolved" if notification.state == "resolved" else notification.severity.capitalize()
    lead = notification.alerts[0]
    return plain(f"{word}: {lead.rule} on {lead.run} ({lead.role})")


def details(notification: Notification) -> str:
    """A line for each of the incident's alerts, the leading one first."""
    lead = notification.alerts[0]
    lines = [alert.message for alert in notification.alerts]
    if notification.state == "resolved":
        ending = ENDINGS.get(lead.resolution or "", "recovered").capitalize()
        step = "" if lead.resolved_step is None else f" at step {lead.resolved_step}"
        lines[0] = f"{ending}{step}. It was: {lines[0]}"
    elif lead.worst:
        lines.append(f"Worst sequences: {', '.join(str(each.id) for each in lead.worst)}")
    text = "\n".join(map(plain, lines))
    return text if len(text) <= _MAX_CHARACTERS else f"{text[: _MAX_CHARACTERS - 1]}…"

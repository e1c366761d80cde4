"""What every kind of receiver has in common."""

import math
from abc import ABC, abstractmethod
from urllib.parse import quote

from rlvitals_service.alerts.model import Notification
from rlvitals_service.alerts.phrases import ENDINGS
from rlvitals_service.notify.config import BaseConfig
from rlvitals_service.store.database import Database, Transaction

_MAX_TEXT = 3000


class DeliveryError(Exception):
    """A receiver did not take a message. The text is shown to users, so it holds no secret.

    Attributes:
        patience: For how many seconds the same message is worth trying again.
        retry_after: The pause that the receiver asked for.
    """

    def __init__(self, problem: str, patience: float = math.inf, retry_after: float = 0.0) -> None:
        super().__init__(problem)
        self.patience = patience
        self.retry_after = retry_after

    @classmethod
    def of(cls, error: Exception) -> "DeliveryError":
        """A library's own text may quote an address or a header, so only its type is kept."""
        return error if isinstance(error, cls) else cls(f"failed with {type(error).__name__}.")


class Receiver(ABC):
    """Most kinds need only `send`. The other methods are for those that keep state."""

    def __init__(self, config: BaseConfig, public_url: str) -> None:
        self.name = config.label
        self.min_severity = config.min_severity
        self._public_url = public_url

    @abstractmethod
    def send(self, notification: Notification) -> None:
        """Send one message that stands alone, or raise."""

    def deliver(self, notification: Notification, database: Database) -> None:
        """Send a notification from the outbox."""
        self.send(notification)

    def remember(self, notification: Notification, tx: Transaction) -> None:  # noqa: B027
        """Called in the transaction that takes a delivered notification out of the outbox."""

    def refresh(self, database: Database) -> bool:
        """Repeat what the receiver would otherwise forget. Return whether anything was sent."""
        return False

    def link(self, notification: Notification) -> str:
        run = quote(notification.run, safe="")
        return f"{self._public_url}/?run={run}&alert={notification.alerts[0].id}"


def headline(notification: Notification) -> str:
    word = "Resolved" if notification.state == "resolved" else notification.severity.capitalize()
    lead = notification.alerts[0]
    return f"{word}: {lead.rule} on {lead.run} ({lead.role})"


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
    text = "\n".join(lines)
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"

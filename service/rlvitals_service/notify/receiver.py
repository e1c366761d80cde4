"""What a type of receiver implements, and what it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

import msgspec
from pydantic import Field

from rlvitals_service.alerts.model import Notification
from rlvitals_service.config_section import Section

T = TypeVar("T")
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class DeliveryError(Exception):
    """A receiver did not take a message.

    The text ends a sentence that starts with the receiver's name. Users see it, so it must hold no
    secret.

    Attributes:
        give_up_after: For how many seconds the same message is worth trying again.
        retry_after: How many seconds the receiver asked us to wait.
    """

    def __init__(
        self, problem: str, give_up_after: float = math.inf, retry_after: float = 0.0
    ) -> None:
        super().__init__(problem)
        self.give_up_after = give_up_after
        self.retry_after = retry_after

    @classmethod
    def of(cls, error: Exception) -> "DeliveryError":
        """Wrap any error. Only its type is kept, because its text may quote a secret."""
        return error if isinstance(error, cls) else cls(f"failed with {type(error).__name__}.")


class RunDeliveryError(DeliveryError):
    """A failure that may concern only the message's run, so other runs' messages need not wait."""


class WandbAlert(NamedTuple):
    """The arguments of W&B's `run.alert`, and the run. `level` is INFO, WARN or ERROR."""

    run: str
    title: str
    text: str
    level: str


@dataclass(frozen=True)
class ReceiverContext:
    """What receivers need from outside their own table of the config file.

    Attributes:
        public_url: The sidecar's address, as the reader of a notification reaches it.
        send_wandb_alert: Raises an alert in a W&B run. None without `wandb_project`.
    """

    public_url: str
    send_wandb_alert: Callable[[WandbAlert], None] | None = None


class ReceiverConfig(Section):
    """The keys of every `[[receivers]]` table. A subclass fixes `type`, and adds its own keys."""

    type: str
    name: Identifier | None = None
    min_severity: Literal["warning", "critical"] = "warning"

    @property
    def label(self) -> str:
        """What the outbox, `/healthz` and `/metrics` call the receiver."""
        return self.name or self.type

    @abstractmethod
    def build(self, context: ReceiverContext) -> "Receiver":
        """Make the receiver that this table describes."""


class IncidentStore(Protocol):
    """The state that one receiver keeps for each incident. It survives a restart."""

    def load(self, notification: Notification, kind: type[T]) -> T | None:
        """What `deliver` last returned for this notification's incident."""

    def load_all(self, kind: type[T]) -> list[T]:
        """The state of every incident that has not been forgotten."""

    def forget(self, notifications: Iterable[Notification]) -> None:
        """Delete the state of these notifications' incidents."""

    def active_incidents(self) -> set[int]:
        """The incidents with an unmuted warning or worse, on a run heard from in the last day."""


class Receiver(ABC):
    """Most types need only `send`. `deliver` and `resend` are for those that keep state."""

    def __init__(self, config: ReceiverConfig, context: ReceiverContext) -> None:
        self.type = config.type
        self.name = config.label
        self.min_severity = config.min_severity
        self._public_url = context.public_url

    @abstractmethod
    def send(self, notification: Notification) -> None:
        """Send one self-contained message, or raise. The outbox retries after a failure."""

    def deliver(self, notification: Notification, store: IncidentStore) -> msgspec.Struct | None:
        """Send a notification from the outbox, and return any state to keep for its incident.

        The state is saved in the transaction that takes the notification out of the outbox.
        """
        self.send(notification)
        return None

    def resend(self, store: IncidentStore) -> bool:
        """Repeat what the receiver would otherwise forget. Return whether anything was sent."""
        return False

    def link(self, notification: Notification) -> str:
        """The address of the incident's story on the live page."""
        run = quote(notification.run, safe="")
        lead = notification.alerts[0]
        return f"{self._public_url}/?run={run}&alert={lead.id}&incident=1"

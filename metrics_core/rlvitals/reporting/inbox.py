"""The alerts that the sidecar's replies bring, handed from the uploader to the training thread."""

import time
from typing import NamedTuple

from rlvitals import wire


class _Received(NamedTuple):
    started: float
    alerts: list[wire.FiringAlert]
    good_until: float


class AlertInbox:
    """It takes no lock: the uploader replaces one value whole.

    Attributes:
        is_read: Whether anybody has asked for alerts.
    """

    def __init__(self) -> None:
        self.is_read = False
        self._received = _Received(0.0, [], 0.0)

    def receive(self, started: float, alerts: list[wire.FiringAlert], good_seconds: float) -> None:
        """Take the reply to the sender that began at `started`."""
        self._received = _Received(started, alerts, time.monotonic() + good_seconds)

    def lose_contact(self) -> None:
        self._received = self._received._replace(good_until=0.0)

    def read(self, started: float, *, current_only: bool) -> list[wire.FiringAlert]:
        """A sender's alerts. With `current_only`, none once the sidecar has stopped answering."""
        received = self._received
        is_stale = current_only and time.monotonic() > received.good_until
        return [] if is_stale or received.started != started else received.alerts

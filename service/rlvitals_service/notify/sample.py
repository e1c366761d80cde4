"""Trying each receiver with a made-up alert, which bypasses the outbox."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.notify.receiver import DeliveryError, Receiver


class Outcome(msgspec.Struct):
    receiver: str
    error: str | None


class Outcomes(msgspec.Struct):
    receivers: list[Outcome]


def send(receivers: Sequence[Receiver]) -> Outcomes:
    """Send the sample to all of the receivers at once, and say how each one did."""
    now = time.time()
    number = int(now)  # A new id each time, or a receiver would drop a second sample as a repeat.
    alert = Alert(
        id=number,
        incident=number,
        run="rlvitals-test",
        role="trainer",
        attempt=0,
        rule="test",
        metric="test",
        severity="warning",
        step=0,
        first_step=0,
        value=None,
        baseline=None,
        message="This is a sample from `rlvitals alerts test`. No run is in trouble.",
        fired_at=now,
    )
    sample = Notification(number, alert.run, "firing", alert.severity, now, [alert])

    def attempt(receiver: Receiver) -> Outcome:
        try:
            receiver.send(sample)
        except Exception as error:
            return Outcome(receiver.name, str(DeliveryError.of(error)))
        return Outcome(receiver.name, None)

    with ThreadPoolExecutor(len(receivers) or 1) as pool:
        return Outcomes(list(pool.map(attempt, receivers)))

"""The thread that sends spooled rollouts. It has its own connection, so no push waits for one."""

import math
import threading
import time

from rlvitals import wire
from rlvitals.http import Backoff
from rlvitals.reporting.rollout_spool import RolloutSpool
from rlvitals.reporting.transport import Failed, Refused, Transport
from rlvitals.warn_once import WarnOnce

PATIENCE_SECONDS = 1.5
"""Once an upload has had no answer for this long, `flush` and `close` don't wait for it."""

_FAILURES_BEFORE_WARNING = 5


class RolloutUploader:
    def __init__(self, spool: RolloutSpool, transport: Transport, warnings: WarnOnce) -> None:
        self._spool, self._transport, self._warnings = spool, transport, warnings
        self._work, self._stopped = threading.Event(), threading.Event()
        self._backoff = Backoff(0.1, 30.0)
        self._failures = 0
        self._retry_at = self._not_before = 0.0
        self._asked_at = math.inf
        self._hurries_asked = self._hurries_done = 0
        self.thread = threading.Thread(target=self._run, name="rlvitals-rollouts", daemon=True)

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether it is still sending what there was at the last `hurry`, and getting answers."""
        now = time.monotonic()
        is_held_up = now - self._asked_at > PATIENCE_SECONDS or now < self._not_before
        return self._hurries_done < self._hurries_asked and not is_held_up

    def wake(self) -> None:
        self._work.set()

    def hurry(self) -> None:
        """Try at once, unless the sidecar has asked for a delay."""
        self._hurries_asked += 1
        self.wake()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._work.clear()
            hurries = self._hurries_asked
            due = self._not_before if hurries > self._hurries_done else self._retry_at
            if (delay := due - time.monotonic()) > 0:
                self._work.wait(delay)
                continue
            is_empty = self._send_waiting()
            # One failure proves little: a server may drop an idle connection as it is reused.
            if is_empty or self._failures > 1:
                self._hurries_done = hurries
            if is_empty:
                self._work.wait()
        self._transport.close()

    def _send_waiting(self) -> bool:
        """False if an upload failed, and is to be tried again."""
        for name in self._spool.waiting():
            if self._stopped.is_set():
                break
            if (body := self._spool.body(name)) and (failure := self._send(name, body)):
                self._back_off(failure)
                return False
            self._spool.discard(name)
            self._failures = 0
            self._backoff.reset()
        return True

    def _send(self, name: str, body: bytes) -> Failed | None:
        if self._spool.is_own(name):  # Only then was it timed by the clock that this reads.
            body = b'{"sent_at":%f,%b' % (time.time(), body[1:])
        self._asked_at = time.monotonic()
        try:
            outcome = self._transport.push(body, wire.ROLLOUTS_ROUTE)
        except Exception as error:
            outcome = Failed("error", f"{error!r}.")
        self._asked_at = math.inf
        if isinstance(outcome, wire.Reply):
            for warning in outcome.warnings:
                self._warnings.warn("sidecar", warning, warning)
        elif isinstance(outcome, Refused):
            self._warnings.warn(
                "rollouts refused",
                f"the sidecar refused rollouts: {outcome.problem} Statistics are not affected.",
            )
        elif outcome.is_unknown_route:
            self._warnings.warn(
                "no rollouts",
                f"the sidecar at {self._transport.url} takes no rollouts, so they are dropped. "
                "Statistics are not affected. To see rollouts, upgrade it.",
            )
        else:
            return outcome
        return None

    def _back_off(self, failure: Failed) -> None:
        self._failures += 1
        now = time.monotonic()
        self._not_before = now + failure.retry_after
        self._retry_at = max(now + self._backoff.next_delay(), self._not_before)
        # Of a sidecar that can't be reached, the statistics' uploader has warned already.
        if self._failures == _FAILURES_BEFORE_WARNING and failure.kind != "unreachable":
            self._warnings.warn(
                "rollouts failed",
                f"can't send rollouts, so they wait in the spool: {failure.problem} "
                "If the sidecar is of an older version, upgrade it.",
            )

"""Telling senders' silence from the sidecar's own absence."""

import threading
import time

_MAX_GAP = 5.0  # Seconds between ticks.
_RETRY_SECONDS = 15.0  # A reporter's longest back-off of 10 s, and time for its request.


class ListeningClock:
    """Knows for how long the sidecar has been able to hear senders without a break.

    A timeout means nothing across a restart, a database outage, a suspend or a jump of the clock.

    Args:
        listened_until: What that method returned in the database's previous sidecar, if it had one.
    """

    def __init__(self, listened_until: float | None = None) -> None:
        self._lock = threading.Lock()
        self._listening_since = self._last_tick = time.time()
        self._break_began = listened_until

    def tick(self, listening: bool = True) -> None:
        """Say whether pushes can be stored now. Call this often: a long gap counts as a break."""
        with self._lock:
            now = time.time()
            if not listening or abs(now - self._last_tick) > _MAX_GAP:
                self._break_began = min(now, self._break_began or self._last_tick)
                self._listening_since = now
            self._last_tick = now

    def listened_for(self, seconds: float) -> float | None:
        """The current time if there has been no break in the last `seconds`, and otherwise None."""
        self.tick()
        return self._last_tick if self._last_tick - self._listening_since >= seconds else None

    def listened_until(self, timeout: float) -> float:
        """The time up to which silence can be judged.

        That is now, except after a break. Then it stays at the start of the break until every
        reporter has had its next retry, and a whole `timeout` besides.
        """
        self.tick()
        with self._lock:
            if self._last_tick - self._listening_since >= _RETRY_SECONDS + timeout:
                self._break_began = None
            return self._break_began or self._last_tick

    def can_judge_silence(self, timeout: float) -> bool:
        """Whether every live sender has had the chance to be heard since the latest break."""
        self.listened_until(timeout)
        return self._break_began is None and self.listened_for(timeout) is not None

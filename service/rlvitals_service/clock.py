"""Telling senders' silence from the sidecar's own absence."""

import threading
import time

_MAX_GAP = 5.0  # Seconds between ticks.


class ListeningClock:
    """Knows for how long the sidecar has been able to hear senders without a break.

    A timeout means nothing across a restart, a database outage, a suspend or a jump of the clock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listening_since = self._last_tick = time.time()

    def tick(self, listening: bool = True) -> None:
        """Say whether pushes can be stored now. Call this often: a long gap counts as a break."""
        with self._lock:
            now = time.time()
            if not listening or abs(now - self._last_tick) > _MAX_GAP:
                self._listening_since = now
            self._last_tick = now

    def listened_for(self, seconds: float) -> float | None:
        """The current time if there has been no break in the last `seconds`, and otherwise None."""
        self.tick()
        return self._last_tick if self._last_tick - self._listening_since >= seconds else None

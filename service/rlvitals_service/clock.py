"""Telling senders' silence from the sidecar's own absence."""

import threading
import time

_MAX_GAP = 5.0


class Watch:
    """Knows for how long the sidecar has been able to hear senders without a break.

    A timeout means nothing across a restart, a database outage, a suspend or a jump of the clock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since = self._checked = time.time()

    def tick(self, listening: bool = True) -> None:
        """Call this often. A long or backward gap between calls is a break too."""
        with self._lock:
            now = time.time()
            if not listening or abs(now - self._checked) > _MAX_GAP:
                self._since = now
            self._checked = now

    def listened_for(self, seconds: float) -> float | None:
        """The time, if there has been no break in the last `seconds`."""
        self.tick()
        return self._checked if self._checked - self._since >= seconds else None

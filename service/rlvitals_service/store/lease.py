"""Choosing the one sidecar, of those that share a database, that exports and notifies.

The leader keeps changing a stored number. Another takes over when it has seen that number stand
still for long enough, by its own monotonic clock, so the machines' clocks need not agree.
"""

import logging
import secrets
import time

from rlvitals_service.store.database import Database

RENEW_SECONDS = 1.0
_HELD_SECONDS = 6.0  # A leader that can't renew stops this soon, well before another starts.
_TAKEOVER_SECONDS = 10.0
LEASE_COUNTER = "leader"
"""The counter that the leader keeps changing. It is 0 while there is none."""

logger = logging.getLogger(__name__)


class Lease:
    """This sidecar's claim to be the leader."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._written = 0  # The number that this sidecar last stored.
        self._seen = 0  # The number that it last found, and when it first found that.
        self._seen_at = time.monotonic()
        # A file lock already keeps every other sidecar off a SQLite database.
        self._held_until = float("inf") if database.is_sqlite else float("-inf")

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._held_until

    def renew(self) -> bool:
        """Keep the lease, or take it if it is free. Run this in a `Worker`."""
        if self._database.is_sqlite:
            return False
        began = time.monotonic()
        with self._database.write() as tx:
            stored = tx.counter(LEASE_COUNTER)
            if stored != self._seen:
                self._seen, self._seen_at = stored, time.monotonic()
            held_by_another = stored not in (0, self._written)
            if held_by_another and began < self._seen_at + _TAKEOVER_SECONDS:
                return False
            self._written = 1 + secrets.randbits(62)
            tx.set_counter(LEASE_COUNTER, self._written)
        if not self.is_held:
            logger.info("This sidecar now exports and notifies for the database.")
        self._held_until = began + _HELD_SECONDS
        return False

    def release(self) -> None:
        """Let another take over at once."""
        if self._written:
            self._held_until = float("-inf")
            with self._database.write() as tx:
                if tx.counter(LEASE_COUNTER) == self._written:
                    tx.set_counter(LEASE_COUNTER, 0)

"""Warnings that are given once, so that a lasting fault never floods the trainer's log."""

import logging

logger = logging.getLogger("rlvitals")

_MAX_SUBJECTS = 20


class WarnOnce:
    """What has gone wrong for one reporter. It takes no lock, so it is safe after a fork.

    Attributes:
        losses: How often values, logs or records were given up on.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._told: dict[str, set[str]] = {}
        self.losses = 0

    def warn(self, kind: str, message: str, subject: str = "") -> None:
        """Warn once for each kind of trouble, or for each of its first few subjects."""
        told = self._told.setdefault(kind, set())
        if subject not in told and len(told) < _MAX_SUBJECTS:
            told.add(subject)
            # A trainer's `dictConfig` disables every logger that it doesn't name.
            logger.disabled = False
            logger.warning("rlvitals (run %r): %s", self._run, message)

    def lose(self, kind: str, message: str, subject: str = "") -> None:
        """Warn of data that will never reach the sidecar."""
        self.losses += 1
        self.warn(kind, message, subject)

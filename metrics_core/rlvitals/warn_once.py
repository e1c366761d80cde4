"""Warnings that are given once, so that a lasting fault never floods the trainer's log."""

import logging

logger = logging.getLogger("rlvitals")

_MAX_SUBJECTS = 20


class WarnOnce:
    """The warnings that one reporter has given. It takes no lock, so it is safe after a fork.

    Attributes:
        losses: How many times data was dropped. `Reporter.flush` returns False when it has risen.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._subjects_by_kind: dict[str, set[str]] = {}
        self.losses = 0

    def warn(self, kind: str, message: str, subject: str = "") -> None:
        """Log `message`, unless this `kind` of problem has been warned of already.

        With a `subject`, such as a metric's name, each of the kind's first few subjects is
        warned of once.
        """
        warned = self._subjects_by_kind.setdefault(kind, set())
        if subject not in warned and len(warned) < _MAX_SUBJECTS:
            warned.add(subject)
            self.tell(message)

    def tell(self, message: str) -> None:
        """Log `message` in any case. It is for the caller to see that this is rare."""
        # A trainer's `dictConfig` disables every logger that it doesn't name.
        logger.disabled = False
        logger.warning("rlvitals (run %r): %s", self._run, message)

    def lose(self, kind: str, message: str, subject: str = "") -> None:
        """Like `warn`, for data that will never reach the sidecar. Each loss is counted."""
        self.losses += 1
        self.warn(kind, message, subject)

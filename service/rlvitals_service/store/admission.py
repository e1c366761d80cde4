"""Keeping a stream's metric names, labels and slices within `intake.limits`."""

import logging
from functools import lru_cache

import msgspec

from rlvitals_service.intake import codec, excess, limits
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Follower
from rlvitals_service.store.streams import Stream

_WINDOWS = Follower("admission")  # Holds an `excess.WindowUse` for each role and window of steps.

logger = logging.getLogger(__name__)


class Admission:
    """Admits the pushes of one transaction to one stream. Call `save` at the end."""

    def __init__(self, tx: Transaction, stream: Stream) -> None:
        self._tx = tx
        self._stream = stream
        self._windows: dict[str, excess.WindowUse] = {}

    def admit(self, checked: CheckedPush) -> tuple[CheckedPush, list[str]]:
        """The push without whatever passes a limit, and a warning for each such limit."""
        contents, main = self._stream.contents, checked.main_metrics
        if not checked.labels and checked.metrics <= contents.metrics:
            return checked, []
        problems: set[str] = set()
        # Copies, because the push is tried again if its commit fails.
        readings, encoded = list(checked.readings), list(checked.encoded)
        for index, record in enumerate(checked.push.records):
            sent = readings[index].stats
            stats = excess.fit_metrics(sent, contents.metrics, main, problems)
            if checked.labels:
                window = self._window(record.step)
                stats = excess.fit_slices(stats, contents.labels, window, main, problems)
            if stats is not sent:
                readings[index] = msgspec.structs.replace(readings[index], stats=stats)
                encoded[index] = codec.encode(readings[index])
        where = f"In the role {self._stream.role!r} of {self._stream.run!r}"
        warnings = [f"{where}, {problem}" for problem in sorted(problems)]
        for warning in warnings:
            _log_once(warning)
        metrics = checked.metrics & contents.metrics
        kept = msgspec.structs.replace(checked, readings=readings, encoded=encoded, metrics=metrics)
        return kept, warnings

    def save(self) -> None:
        for key, window in self._windows.items():
            if window.changed:
                window.changed = False
                _WINDOWS.save(self._tx, self._stream.run, key, window)

    def _window(self, step: int) -> excess.WindowUse:
        key = f"{step - step % limits.SLICE_WINDOW}:{self._stream.role}"
        if key not in self._windows:
            stored = _WINDOWS.load(self._tx, self._stream.run, key, excess.WindowUse)
            self._windows[key] = stored or excess.WindowUse()
        return self._windows[key]


@lru_cache(maxsize=1024)
def _log_once(warning: str) -> None:
    """The reply has it too, but not every sender reads that."""
    logger.warning("%s", warning)

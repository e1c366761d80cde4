"""Running the monitor on the live log, and storing what it finds."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from rlvitals.text import plain
from rlvitals_service.alerts import storage
from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.alerts.monitor import Monitor, RunState
from rlvitals_service.clock import Watch
from rlvitals_service.errors import UnavailableError
from rlvitals_service.settings import Settings
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction

_BATCH = 64
_TURN_SECONDS = 0.02  # Pushes wait while a turn holds the database.
_LIVENESS_SECONDS = 86_400.0  # A run that has been quiet for longer has had its alert.
_STATE = "state"

logger = logging.getLogger(__name__)


class Alerter:
    """Alerts, their state, the log position and queued notifications change in one transaction."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        watch: Watch,
        enqueue: Callable[[Transaction, Notification], None],
    ) -> None:
        self._database = database
        self._settings = settings
        self._watch = watch
        self._enqueue = enqueue
        self._follower = log.Follower("alerts")
        self._rules_for = lru_cache(maxsize=1024)(settings.alerts.rules_for)

    def turn(self) -> bool:
        """Judge the next stretch of the log. Return whether there was any."""
        with self._database.read() as tx:
            if self._is_current(tx):
                return False
        monitors: dict[str, Monitor] = {}
        with self._database.write() as tx:
            deadline = time.monotonic() + _TURN_SECONDS
            position = log.head(tx)  # In case all that is left belongs to deleted runs.
            for change in log.read(tx, self._follower.position(tx), _BATCH):
                if change.run not in monitors:
                    monitors[change.run] = self._open(tx, change.run)
                self._follow(monitors[change.run], change)
                position = change.id
                if time.monotonic() > deadline:
                    break
            for run, monitor in monitors.items():
                self._save(tx, run, monitor)
            self._follower.advance(tx, position)
        _announce(list(monitors.values()))
        return True

    def catch_up(self, seconds: float) -> None:
        """Let a reader see the alerts of the steps that were just pushed."""
        deadline = time.monotonic() + seconds
        with suppress(UnavailableError):  # What is stored can still be read from a full disk.
            while self.turn() and time.monotonic() < deadline:
                pass

    def check_liveness(self) -> bool:
        timeout = self._settings.step_timeout
        if self._watch.listened_for(timeout) is None:
            return False
        with self._database.read() as tx:
            recent = streams.heard_since(tx, time.time() - _LIVENESS_SECONDS)
            # A dry run, so that a healthy stream costs the pushes nothing.
            due = [each for each in recent if self._check(tx, each, dry=True)]
        for stream in due:
            with self._database.write() as tx:
                monitor = self._check(tx, stream, dry=False) if streams.get(tx, stream.id) else None
                if monitor:
                    self._save(tx, stream.run, monitor)
            _announce([monitor] if monitor else [])
        return False

    def acknowledge(self, alert_id: int) -> Alert | None:
        def mark(alerts: list[Alert], _state: RunState) -> None:
            alerts[0].acknowledged = True

        return self._edit(alert_id, mark)

    def mute(self, alert_id: int, seconds: float) -> Alert | None:
        """Keep an alert's rule from notifying on its run. Zero seconds unmutes."""
        until = time.time() + seconds if seconds else 0.0

        def mark(alerts: list[Alert], state: RunState) -> None:
            state.incidents.mutes[alerts[0].rule] = until
            for alert in alerts:
                alert.muted_until = until or None

        return self._edit(alert_id, mark)

    def _edit(self, alert_id: int, mark: Callable[[list[Alert], RunState], None]) -> Alert | None:
        """`mark` gets the alert, and then the others of its rule in the run's open incidents."""
        with self._database.write() as tx:
            if (stored := storage.get(tx, alert_id)) is None:
                return None
            monitor = self._open(tx, stored.run)
            held = {a.id: a for a in monitor.state.incidents.alerts() if a.rule == stored.rule}
            alerts = [held.pop(alert_id, stored), *held.values()]
            mark(alerts, monitor.state)
            monitor.changed = {alert.id: alert for alert in alerts}
            self._save(tx, stored.run, monitor)
        return alerts[0]

    def _check(self, tx: Transaction, stream: streams.Stream, dry: bool) -> Monitor | None:
        # Steps that are still to be judged are progress that the state does not show yet.
        if log.read(tx, self._follower.position(tx), 1, stream.id):
            return None
        monitor = self._open(tx, stream.run, dry)
        changed = monitor.check_liveness(stream, time.time(), self._settings.step_timeout)
        return monitor if changed else None

    def _follow(self, monitor: Monitor, change: log.Change) -> None:
        try:
            monitor.follow(change)
        except (ArithmeticError, ValueError):
            # Absurd numbers in one step must not stop the alerts of every run for good.
            logger.exception("Skipped the rules for step %d of %r.", change.step, change.run)

    def _is_current(self, tx: Transaction) -> bool:
        return log.head(tx) <= self._follower.position(tx)

    def _open(self, tx: Transaction, run: str, dry: bool = False) -> Monitor:
        state = self._follower.load(tx, run, _STATE, RunState) or RunState()
        return Monitor(tx, state, self._rules_for(run), int if dry else tx.new_id)

    def _save(self, tx: Transaction, run: str, monitor: Monitor) -> None:
        self._follower.save(tx, run, _STATE, monitor.state)
        for alert in monitor.changed.values():
            storage.save(tx, alert)
        for notification in monitor.notifications:
            stream = streams.find(tx, run, notification.alerts[0].role)
            if notification.state == "resolved" or not (stream and stream.contents.imported):
                self._enqueue(tx, notification)


def _announce(monitors: Sequence[Monitor]) -> None:
    for monitor in monitors:
        for alert in monitor.changed.values():
            message = plain(alert.message)
            if alert.id in monitor.raised or alert.state == "firing":
                where = (alert.severity, alert.run, alert.rule, alert.metric)
                logger.warning("Alert (%s) on %r, %s of %r: %s", *where, message)
            if alert.state == "resolved":
                logger.info("Resolved on %r (%s): %s", alert.run, alert.resolution, message)

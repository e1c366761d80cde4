"""Running the rules on the live log, and committing what they find.

The rules run on a read snapshot, so no push waits for them. Their results are then committed in
one short transaction: alerts, the rules' state, the log position and queued notifications. If
something that they rested on has changed meanwhile, nothing is committed and they run again.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec

from rlvitals import wire
from rlvitals.text import plain
from rlvitals_service.alerts import feed, imported, storage
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.alerts.lifecycle import Lifecycle
from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.alerts.pipeline import AlertPipeline, RunState
from rlvitals_service.clock import ListeningClock
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.worker import Throttle, Worker

_CHANGES_PER_TURN = 64
_TURN_SECONDS = 0.02  # Short turns let the throttle give the interpreter to requests.
_POLL_SECONDS = 0.004
_LIVENESS_SECONDS = 86_400.0  # A run that has been quiet for longer has had its alert.
_STATE_KEY = "state"

_follower = log.Follower("alerts")
logger = logging.getLogger(__name__)


@dataclass
class _Draft:
    """Work on one run that is not committed yet, and what it rests on.

    Attributes:
        stored_state: The run's state as it was read, still encoded.
        stream_ids: The streams that were read. Deleting the run removes them, and no id is reused.
        cleared: How many of its notifications are known not to be about imported history.
        marked: How many of its new alerts have been marked as imported or not.
    """

    run: str
    pipeline: AlertPipeline
    stored_state: msgspec.Raw | None
    stream_ids: set[int] = field(default_factory=set)
    cleared: int = 0
    marked: int = 0

    def is_current(self, tx: Transaction) -> bool:
        """False after a delete, a mute, an acknowledgement, or any other commit on this run."""
        unchanged = _follower.load(tx, self.run, _STATE_KEY, msgspec.Raw) == self.stored_state
        return unchanged and all(streams.get(tx, each) for each in self.stream_ids)

    def mark_imported(self, tx: Transaction, change: feed.Entry | None = None) -> None:
        """Mark the new alerts that come from a file, and unmark any that a live step takes up."""
        lifecycle = self.pipeline.lifecycle
        alerts = lifecycle.raised[self.marked :]
        self.marked = len(lifecycle.raised)
        if change:
            alerts += [
                each
                for each in lifecycle.changed.values()
                if each.imported and (each.role, each.latest_step) == (change.role, change.step)
            ]
        position = change.id if change else None
        for alert in alerts:
            alert.imported = imported.is_history(tx, alert, position)

    def withhold_history(self, tx: Transaction, position: int | None = None) -> None:
        """Drop the new notifications that come from an imported file.

        Args:
            position: The entry of the log that gave them, if one did.
        """
        lifecycle = self.pipeline.lifecycle
        new = lifecycle.notifications[self.cleared :]
        del lifecycle.notifications[self.cleared :]
        for notification in new:
            # Provisional ids count down from -1.
            newest = max(notification.alerts, key=lambda alert: (alert.id < 0, abs(alert.id)))
            if notification.state == "resolved" or not imported.is_history(tx, newest, position):
                lifecycle.notifications.append(notification)
            elif incident := lifecycle.incidents.of(newest):
                incident.is_history, incident.notified = True, False
        self.cleared = len(lifecycle.notifications)


class Alerter:
    """The sidecar's alerts. `worker` calls `turn`, once it is started.

    Args:
        enqueue: Queues a notification, inside the transaction that stores its alerts.
    """

    def __init__(
        self,
        database: Database,
        config: AlertConfig,
        step_timeout: float,
        clock: ListeningClock,
        enqueue: Callable[[Transaction, Notification], None],
        throttle: Throttle | None = None,
    ) -> None:
        self.worker = Worker("alerts", self.turn, interval=0.1, throttle=throttle)
        self._database = database
        self._rules_for = lru_cache(maxsize=1024)(config.rules_for)
        self._step_timeout = step_timeout
        self._clock = clock
        self._enqueue = enqueue
        self._closed: set[streams.Heard] = set()  # Only a push or an alert changes these.

    def turn(self) -> bool:
        """Judge the next stretch of the log. Return whether there was any."""
        drafts: dict[str, _Draft] = {}
        with self._database.read() as tx:
            # `end` stays at the head if all that is left belongs to deleted runs.
            start, end = _follower.position(tx), feed.head(tx)
            if end <= start:
                return False
            deadline = time.monotonic() + _TURN_SECONDS
            for change in feed.read(tx, start, _CHANGES_PER_TURN):
                if change.run not in drafts:
                    drafts[change.run] = self._draft(tx, change.run)
                drafts[change.run].stream_ids.add(change.stream)
                if isinstance(change, log.Change):
                    drafts[change.run].pipeline.process(tx, change)
                else:
                    drafts[change.run].pipeline.take_rollouts(tx, change, time.time())
                drafts[change.run].mark_imported(tx, change)
                drafts[change.run].withhold_history(tx, change.id)
                end = change.id
                if time.monotonic() > deadline:
                    break
        with self._database.write() as tx:
            overtaken = _follower.position(tx) != start  # By another sidecar on this database.
            if overtaken or not all(draft.is_current(tx) for draft in drafts.values()):
                return True
            for draft in drafts.values():
                self._save(tx, draft)
            _follower.advance(tx, end)
        for draft in drafts.values():
            _log_changes(draft.pipeline.lifecycle)
        return True

    def check_liveness(self) -> None:
        """Run the liveness rules. A healthy stream needs no write, and a closed one no read."""
        with self._database.read() as tx:
            since = time.time() - _LIVENESS_SECONDS
            recent = {each for each in streams.last_heard(tx) if each[2] >= since}
            alerting = {run for _, run in storage.firing_or_after(tx, wire.MAX_INTEGER)}
        self._closed = {each for each in self._closed & recent if each[1] not in alerting}
        for stream_id, _, _ in sorted(recent - self._closed):
            if draft := self._draft_liveness(stream_id):
                with self._database.write() as tx:
                    if not draft.is_current(tx):
                        continue
                    self._save(tx, draft)
                _log_changes(draft.pipeline.lifecycle)

    def catch_up(self, seconds: float) -> None:
        """Wait this long at most for the worker to judge the steps that have closed so far.

        It lets a reader see the alerts of what was just pushed, and itself writes nothing.
        """
        deadline = time.monotonic() + seconds
        with self._database.read() as tx:
            position, head = _follower.position(tx), feed.head(tx)
        # A failing worker is not waited for: what is stored can still be read from a full disk.
        while position < head and self.worker.error is None and time.monotonic() < deadline:
            self.worker.wake()
            time.sleep(_POLL_SECONDS)
            with self._database.read() as tx:
                position = _follower.position(tx)

    def acknowledge(self, alert_id: int, acknowledged: bool = True) -> Alert | None:
        def edit(_tx: Transaction, lifecycle: Lifecycle, alert: Alert) -> None:
            lifecycle.acknowledge(alert, acknowledged)

        return self._edit(alert_id, edit)

    def mute(self, alert_id: int, seconds: float) -> Alert | None:
        """Keep an alert's rule from notifying on its run. Zero seconds unmutes."""
        until = time.time() + seconds if seconds else None

        def edit(tx: Transaction, lifecycle: Lifecycle, alert: Alert) -> None:
            lifecycle.mute(alert.rule, storage.load(tx, alert.run), until)

        return self._edit(alert_id, edit)

    def _edit(
        self, alert_id: int, edit: Callable[[Transaction, Lifecycle, Alert], None]
    ) -> Alert | None:
        """Return the alert as it then stands, or None if there is no such alert."""
        with self._database.write() as tx:
            if (stored := storage.get(tx, alert_id)) is None:
                return None
            draft = self._draft(tx, stored.run)
            edit(tx, draft.pipeline.lifecycle, stored)
            self._save(tx, draft)
        return draft.pipeline.lifecycle.changed[alert_id]

    def _draft_liveness(self, stream_id: int) -> _Draft | None:
        """Each stream gets a fresh snapshot, since the roles of a run share its state."""
        with self._database.read() as tx:
            stream = streams.get(tx, stream_id)
            # Steps that are still to be judged are progress that the state does not show yet.
            if stream is None or log.read(tx, _follower.position(tx), 1, stream_id):
                return None
            draft = self._draft(tx, stream.run)
            draft.stream_ids.add(stream_id)
            timeout = self._step_timeout
            listened = self._clock.can_judge_silence(timeout)
            changed = draft.pipeline.check_liveness(tx, stream, time.time(), timeout, listened)
            if not changed and streams.has_closed(tx, stream, time.time() - timeout):
                self._closed.add((stream.id, stream.run, stream.heard_at))
        return draft if changed else None

    def _draft(self, tx: Transaction, run: str) -> _Draft:
        stored = _follower.load(tx, run, _STATE_KEY, msgspec.Raw)
        state = RunState() if stored is None else msgspec.msgpack.decode(stored, type=RunState)
        return _Draft(run, AlertPipeline(state, self._rules_for(run)), stored)

    def _save(self, tx: Transaction, draft: _Draft) -> None:
        lifecycle = draft.pipeline.lifecycle
        draft.mark_imported(tx)
        draft.withhold_history(tx)
        lifecycle.assign_ids(tx.new_id)
        for alert in lifecycle.changed.values():
            storage.save(tx, alert)
        for notification in lifecycle.notifications:
            self._enqueue(tx, notification)
        _follower.save(tx, draft.run, _STATE_KEY, draft.pipeline.state)


def _log_changes(lifecycle: Lifecycle) -> None:
    for alert in {each.id: each for each in (*lifecycle.raised, *lifecycle.worsened)}.values():
        where = (alert.severity, alert.run, alert.rule, alert.metric)
        logger.warning("Alert (%s) on %r, %s of %r: %s", *where, plain(alert.message))
    for alert in (each for each in lifecycle.ended if each.resolution):
        logger.info("Resolved on %r (%s): %s", alert.run, alert.resolution, plain(alert.message))

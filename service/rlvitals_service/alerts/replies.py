"""Telling each live reporter which alerts are firing for its launch, in the replies to its pushes.

Attempts can't say whose an alert is: roles number them apart, and launches may share one. So an
alert is a sender's if the step that last showed the trouble was measured after the sender began.
"""

from functools import cache
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from rlvitals import wire
from rlvitals_service.alerts import last_good, storage
from rlvitals_service.alerts.incidents import is_liveness
from rlvitals_service.alerts.model import SEVERITIES, Alert
from rlvitals_service.alerts.rules.diagnosed import MISMATCH
from rlvitals_service.steps import Sender, oldest_live_attempt
from rlvitals_service.store import log, records, schema, streams
from rlvitals_service.store.checkpoints import SavedCheckpoint
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.ingest import AlertsOfSender

_MAX_MESSAGE_LENGTH = 1000
_MAX_SUSPECTS = 8

_steps, _changes = schema.steps, schema.changes
_COUNTED_STEP = (
    sa.select(_steps.c.attempt, _steps.c.reporters, _changes.c.time, _changes.c.at)
    .join_from(_steps, _changes, _changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream", "step"), _steps.c.counted, _steps.c.announced.is_not(None))
    # A relaunch may have redone the step, before the rules have seen that.
    .where(_changes.c.id <= sa.bindparam("judged"))
)
_senders, _streams = schema.senders, schema.streams
_LAST_HEARD = (
    sa.select(sa.func.max(_senders.c.heard_at))
    .join_from(_senders, _streams, _streams.c.id == _senders.c.stream)
    .where(matching(_streams, "run", "role"), matching(_senders, "attempt"))
    .where(_senders.c.started + _senders.c.clock_offset <= sa.bindparam("began_by"))
)


class _Dated(NamedTuple):
    """`measured_at` is by the sidecar's clock. It is None for a liveness alert."""

    shown: wire.FiringAlert
    alert: Alert
    measured_at: float | None


def alerts_of_senders(tx: Transaction, stream: streams.Stream, now: float) -> AlertsOfSender:
    """For one commit. A healthy run costs it one query, and only if some sender asks."""
    latest_attempt = oldest_live_attempt(wire.MAX_INTEGER, stream.contents.resumes)

    @cache
    def firing() -> list[_Dated]:
        return _firing(tx, stream.run, now)

    @cache
    def last_heard(role: str, attempt: int, began_by: float) -> float | None:
        where = {"run": stream.run, "role": role, "attempt": attempt}
        heard_at: float | None = tx.value(_LAST_HEARD, began_by=began_by, **where)
        return heard_at

    def is_of(sender: Sender, dated: _Dated) -> bool:
        alert, at = dated.alert, dated.measured_at
        if at is None:  # It rests on no step, but on its launch's senders.
            is_own_attempt = (alert.role, alert.attempt) == (stream.role, sender.attempt)
            if is_own_attempt and sender.began <= alert.fired_at:
                return True  # This is one of them, so the others need not be read.
            at = last_heard(alert.role, alert.attempt, alert.fired_at)
        return at is not None and at >= sender.began

    def alerts_of(sender: Sender) -> list[wire.FiringAlert]:
        if sender.attempt < latest_attempt or sender.superseded_from is not None:
            return []
        return [each.shown for each in firing() if is_of(sender, each)]

    return alerts_of


def _firing(tx: Transaction, run: str, now: float) -> list[_Dated]:
    """As many as fit in a reply. Those that a guard may act on come first, the worst leading."""
    alerts = storage.firing_of_run(tx, run)
    alerts.sort(key=lambda a: (a.is_muted(now) or is_liveness(a), -SEVERITIES.index(a.severity)))
    found, room = [], wire.MAX_REPLY_ALERT_BYTES
    for alert in alerts:
        measured_at = None if is_liveness(alert) else _measured_at(tx, alert)
        if measured_at is not None or is_liveness(alert):
            shown = _to_wire(alert, last_good.checkpoint_of(tx, alert), now)
            if (size := len(msgspec.json.encode(shown))) <= room:
                found.append(_Dated(shown, alert, measured_at))
                room -= size
    return found


def _measured_at(tx: Transaction, alert: Alert) -> float | None:
    """By the sidecar's clock. None if the alert's step has been rolled back since."""
    stream = streams.find(tx, alert.run, alert.role)
    if stream is None:
        return None
    step = alert.step if alert.latest_step is None else alert.latest_step
    measured_at = _step_measured_at(tx, stream, alert, step)
    if measured_at is None and alert.rule == MISMATCH.name:  # Rollouts can precede their step.
        return _step_measured_at(tx, stream, alert, alert.step)
    return measured_at


def _step_measured_at(
    tx: Transaction, stream: streams.Stream, alert: Alert, step: int
) -> float | None:
    where = {"stream": stream.id, "step": step, "judged": log.Follower("alerts").position(tx)}
    for attempt, reporters, time, logged_at in tx.rows(_COUNTED_STEP, **where):
        if attempt == alert.attempt or step > alert.step:
            newest = records.decode_bits(reporters).bit_length() - 1
            offset = streams.sender(tx, stream.id, attempt, newest).clock_offset
            return float(min(logged_at, time + offset))
    return None


def _to_wire(alert: Alert, saved: SavedCheckpoint | None, now: float) -> wire.FiringAlert:
    """`saved` is read afresh, because the push being answered may have deleted the alert's own."""
    return wire.FiringAlert(
        id=alert.id,
        incident=alert.incident,
        role=alert.role,
        rule=alert.rule,
        metric=alert.metric,
        severity=alert.severity,
        step=alert.step,
        first_step=alert.first_step,
        message=alert.message[:_MAX_MESSAGE_LENGTH],
        suspects=alert.suspects[:_MAX_SUSPECTS],
        last_good_step=alert.last_good_step,
        checkpoint=saved.path if saved else None,
        checkpoint_step=saved.step if saved else None,
        muted=alert.is_muted(now),
        liveness=is_liveness(alert),
        cause=alert.cause,
    )

"""The last step and checkpoint from before an incident's trouble began."""

from collections.abc import Iterable

import sqlalchemy as sa

from rlvitals_service.alerts import learning_rate
from rlvitals_service.alerts.incidents import Incident, is_about_speed, is_liveness
from rlvitals_service.alerts.lifecycle import UPDATE_SIZE_RULES, Lifecycle
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.watch import CutShort
from rlvitals_service.store import checkpoints, log, points, schema, streams
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.series import Window

# Drift shows an update only at the next step that reuses a batch, which may be the step after next.
_DRIFT_LAG_STEPS = 2
_MOST_STEPS_PER_BATCH = 16
_NO_DRIFT = 1e-12

_changes = schema.changes
# The log is read, and not the steps, because compaction leaves it whole.
_CLOSED_BEFORE = (
    sa.select(_changes.c.step, _changes.c.at)
    .where(
        matching(_changes, "stream"),
        _changes.c.kind == log.Kind.CLOSED.value,
        _changes.c.step < sa.bindparam("onset"),
        _changes.c.id <= sa.bindparam("position"),
    )
    .order_by(_changes.c.id.desc())
    .limit(1)
)


def mark(tx: Transaction, lifecycle: Lifecycle, incident: Incident, position: int) -> None:
    """Set both on an incident's alerts. `position` is how far the log has been judged."""
    watch = lifecycle.incidents.watch
    standing = [a for a in incident.alerts if a.resolution in (None, "recovered")]
    harmful = [a for a in standing if a.severity != "info" and not watch(a).is_harmless]
    if not standing or is_about_speed(standing[0]):
        return
    # A symptom that was noticed after its cause may reach back into healthy drift.
    lead, *others = lifecycle.by_likelihood(harmful or standing, standing[-1].fired_at)
    early = [lead, *(alert for alert in others if alert.step <= lead.step)]
    first = min(early, key=lambda alert: alert.first_step)
    step = _step_before(tx, first, position, watch(first).cut_short)
    saved = None if step is None else checkpoints.latest(tx, first.run, step)
    found = (step, saved.path if saved else None, saved.step if saved else None)
    for alert in standing:
        if (alert.last_good_step, alert.checkpoint, alert.checkpoint_step) != found:
            alert.last_good_step, alert.checkpoint, alert.checkpoint_step = found
            lifecycle.changed[alert.id] = alert


def checkpoint_of(tx: Transaction, alert: Alert) -> checkpoints.SavedCheckpoint | None:
    """The checkpoint that an alert should name now."""
    step = alert.last_good_step
    return None if step is None else checkpoints.latest(tx, alert.run, step)


def follow_checkpoints(tx: Transaction, lifecycle: Lifecycle, alerts: Iterable[Alert]) -> None:
    """The trainer may delete the checkpoint that an alert names, or record a better one late."""
    for alert in alerts:
        saved = checkpoint_of(tx, alert)
        found = (saved.path, saved.step) if saved else (None, None)
        if (alert.checkpoint, alert.checkpoint_step) != found:
            alert.checkpoint, alert.checkpoint_step = found
            lifecycle.changed[alert.id] = alert


def _step_before(
    tx: Transaction, alert: Alert, position: int, earlier: CutShort | None
) -> int | None:
    if (stream := streams.find(tx, alert.run, alert.role)) is None:
        return None
    # A liveness alert's `first_step` is the last that closed, which was itself good.
    onset = alert.first_step + is_liveness(alert)
    if alert.rule in UPDATE_SIZE_RULES:
        onset = _first_large_update(tx, alert, stream.id)
    rows = tx.rows(_CLOSED_BEFORE, stream=stream.id, onset=onset, position=position)
    if not rows:
        return None
    step, closed_at = int(rows[0][0]), rows[0][1]
    if earlier and closed_at < earlier.at:  # A relaunch went on from a step that was in trouble.
        return None if earlier.last_good_step is None else min(step, earlier.last_good_step)
    return step


def _first_large_update(tx: Transaction, alert: Alert, stream: int) -> int:
    """Drift is read before an update, so it may show that of an earlier step.

    It does where each step makes one update and a batch serves several steps, as in TRL. Such a
    run has no drift at the steps that begin a batch.
    """
    shown_at = alert.first_step
    jump = learning_rate.jump_before(tx, alert, Window(stream))
    if jump and shown_at - _DRIFT_LAG_STEPS <= jump.step < shown_at:
        return jump.step
    before = Window(stream, max(0, shown_at - _MOST_STEPS_PER_BATCH), max(0, shown_at - 1))
    found = points.read(tx, before, "approxkl", None, None)
    drifts = (point.mean for each in found for point in each.points if point.mean is not None)
    return shown_at - any(abs(drift) < _NO_DRIFT for drift in drifts)

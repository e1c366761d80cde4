"""Writing what `closing` has decided to the `log`, and keeping the `totals` in step with it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.readings import Readings, pool
from rlvitals.wire import MAX_INTEGER
from rlvitals_service.intake import codec
from rlvitals_service.steps import Sender, State
from rlvitals_service.store import records, schema, streams, totals
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.log import Kind
from rlvitals_service.store.records import Step, StoredRecord

_BURST_SECONDS = 10.0
"""Only an entry this recent is deleted when the next one for its step replaces it.

Otherwise a follower that is behind could meet the step's values too late in the log to alert.
"""

_steps, _changes = schema.steps, schema.changes
_LATEST_CLOSED_BEFORE = (
    sa.select(_steps.c.step, _changes.c.data)
    .join_from(_steps, _changes, _changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream"), _steps.c.step < bindparam("before"))
    .where(_steps.c.counted, _steps.c.announced.is_not(None))
    .order_by(_steps.c.step.desc())
    .limit(1)
)
_LOGGED_VALUES = sa.select(_changes.c.time, _changes.c.data).where(matching(_changes, "id"))
_INSERT_CHANGE = sa.insert(_changes)
_DELETE_IF_RECENT = sa.delete(_changes).where(
    matching(_changes, "id"), _changes.c.at >= bindparam("since")
)


class LogWriter:
    """One transaction's entries in one stream's log. Call `save` once the steps are saved."""

    def __init__(self, tx: Transaction, stream: streams.Stream, now: float) -> None:
        self._tx, self._stream, self._now = tx, stream, now
        self._rows: list[dict[str, Any]] = []
        self._replaced: list[dict[str, float]] = []
        self._withdrawn_steps: list[int] = []

    @property
    def latest_step(self) -> int:
        """The step that the gauges show, or 0 if they show none."""
        return self._totals.step or 0

    def add_closed(
        self, kind: Kind, step: Step, counted: Iterable[Sender], received: list[StoredRecord]
    ) -> None:
        """Pool a closed step's counted records, and pass the result to the totals and the log."""
        parts = [record for _, record in records.sent_by(received, counted)]
        readings = records.pooled(parts)
        untallied = [record for record in received if record.id > step.tallied]
        same_records = len(untallied) == len(parts) == len(received)
        self._tally(step, untallied, readings if same_records else records.pooled(untallied))
        data = parts[0].data if len(parts) == 1 else codec.encode(readings)
        # None is left if the step's only record is a merged one that has stopped counting.
        time = max((record.time for record in parts), default=self._now)
        self._add_step(kind, step, readings, data, time)

    def add_late(
        self, kind: Kind, step: Step, counted: list[StoredRecord], late: list[StoredRecord]
    ) -> None:
        """Add records to a step's logged values, without reading its other records again.

        Args:
            counted: Those of the `late` records that count.
        """
        [(time, data)] = self._tx.rows(_LOGGED_VALUES, id=step.change)
        added = records.pooled(counted)
        self._tally(step, late, added if len(counted) == len(late) else records.pooled(late))
        readings = pool([codec.decode(data), added])
        time = max([time, *(record.time for record in counted)])
        self._add_step(kind, step, readings, codec.encode(readings), time)

    def withdraw(self, kind: Kind, step: int, attempt: int) -> None:
        """Log that a step no longer counts. After a `ROLLBACK`, neither does any later one."""
        self._totals.withdraw(step, MAX_INTEGER if kind is Kind.ROLLBACK else step)
        self._withdrawn_steps.append(step)
        self._add(kind, step, attempt, State.OPEN, self._now, None)

    def save(self) -> None:
        tx, stream = self._tx, self._stream
        tx.run_many(_DELETE_IF_RECENT, self._replaced)
        tx.run_many(_INSERT_CHANGE, self._rows)
        if self._withdrawn_steps:
            # The latest means fall back to the last step that still counts.
            before = min(self._withdrawn_steps)
            for step, data in tx.rows(_LATEST_CLOSED_BEFORE, stream=stream.id, before=before):
                self._totals.set_latest(step, codec.decode(data).stats)
        if self._rows:
            totals.save(tx, stream.id, self._totals)

    def _tally(self, step: Step, untallied: Sequence[StoredRecord], pooled: Readings) -> None:
        """The running sums never go back, so they take every record once, counted or not."""
        self._totals.add(pooled.stats)
        step.tallied = max((record.id for record in untallied), default=step.tallied)

    def _add_step(
        self, kind: Kind, step: Step, readings: Readings, data: bytes, time: float
    ) -> None:
        """Log a step's pooled values. `data` is `readings`, encoded."""
        stream = self._stream
        # If compaction has already passed this step, it must come back for the new records.
        stream.compacted_through = min(stream.compacted_through, step.step - 1)
        if kind is not Kind.UNCOUNTED:
            self._totals.set_latest(step.step, readings.stats)
        if step.counted:
            stream.unpacked += 1
            stream.uncompacted += 1
        if step.change and step.replaceable and kind is not Kind.CLOSED:
            self._replaced.append({"id": step.change, "since": self._now - _BURST_SECONDS})
        step.change = self._add(kind, step.step, step.attempt, step.state, time, data)

    def _add(
        self, kind: Kind, step: int, attempt: int, state: int, time: float, data: bytes | None
    ) -> int:
        """Add an entry to the log, and return its id. `log.Change` describes the fields."""
        change_id = self._tx.new_id()
        self._rows.append(
            {
                "id": change_id,
                "stream": self._stream.id,
                "step": step,
                "attempt": attempt,
                "kind": kind.value,
                "state": int(state),
                "at": self._now,
                "time": time,
                "data": data,
            }
        )
        return change_id

    @cached_property
    def _totals(self) -> totals.Totals:
        """Loaded on first use, because most pushes close no step."""
        return totals.load(self._tx, self._stream.id)

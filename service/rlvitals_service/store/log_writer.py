"""Writing what `closing` has decided to the `log`, and keeping the `totals` in step with it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.intake import codec
from rlvitals_service.steps import Sender, State
from rlvitals_service.store import records, schema, streams, totals
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.log import Kind
from rlvitals_service.store.records import Step, StoredRecord

_steps = schema.steps
_LATEST_CLOSED_BEFORE = (
    sa.select(_steps.c.step, schema.changes.c.data)
    .join_from(_steps, schema.changes, schema.changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream"), _steps.c.step < bindparam("before"))
    .where(_steps.c.counted, _steps.c.announced.is_not(None))
    .order_by(_steps.c.step.desc())
    .limit(1)
)
_INSERT_CHANGE = sa.insert(schema.changes)


class LogWriter:
    """One transaction's entries in one stream's log. Call `save` once the steps are saved."""

    def __init__(self, tx: Transaction, stream: streams.Stream, now: float) -> None:
        self._tx, self._stream, self._now = tx, stream, now
        self._rows: list[dict[str, Any]] = []
        self._withdrawn_steps: list[int] = []

    @property
    def latest_step(self) -> int:
        """The step that the gauges show, or 0 if they show none."""
        return self._totals.step or 0

    def add_closed(
        self, kind: Kind, step: Step, counted: Sequence[Sender], received: list[StoredRecord]
    ) -> None:
        """Pool a closed step's counted records, and pass the result to the totals and the log."""
        stream = self._stream
        parts = [record for _, record in records.sent_by(received, counted)]
        readings = records.pooled(parts)

        # The running sums never go back, so they take every record once, counted or not.
        untallied = [record for record in received if record.id > step.tallied]
        same_records = len(untallied) == len(parts) == len(received)
        self._totals.add((readings if same_records else records.pooled(untallied)).stats)
        step.tallied = max(record.id for record in received)

        # If compaction has already passed this step, it must come back for the new records.
        stream.compacted_through = min(stream.compacted_through, step.step - 1)
        if kind is not Kind.UNCOUNTED:
            self._totals.set_latest(step.step, readings.stats)
        if step.counted:
            stream.unpacked += 1
            stream.uncompacted += 1
        data = parts[0].data if len(parts) == 1 else codec.encode(readings)
        time = max(record.time for record in parts)
        step.change = self._add(kind, step.step, step.attempt, step.state, time, data)

    def withdraw(self, kind: Kind, step: int, attempt: int) -> None:
        """Log that a step no longer counts. After a `ROLLBACK`, neither does any later one."""
        self._totals.withdraw(step, MAX_INTEGER if kind is Kind.ROLLBACK else step)
        self._withdrawn_steps.append(step)
        self._add(kind, step, attempt, State.OPEN, self._now, None)

    def save(self) -> None:
        tx, stream = self._tx, self._stream
        tx.run_many(_INSERT_CHANGE, self._rows)
        if self._withdrawn_steps:
            # The latest means fall back to the last step that still counts.
            before = min(self._withdrawn_steps)
            for step, data in tx.rows(_LATEST_CLOSED_BEFORE, stream=stream.id, before=before):
                self._totals.set_latest(step, codec.decode(data).stats)
        if self._rows:
            totals.save(tx, stream.id, self._totals)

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

"""Merging an old step's records into one, so that disk use does not grow with ranks times steps.

Pooled and per-slice values stay exactly as they are. What is lost is the split by rank.
"""

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service.steps import State
from rlvitals_service.store import records, schema, streams
from rlvitals_service.store.database import Database, Transaction, Upsert, matching
from rlvitals_service.store.records import Step

EVERY_STEPS = 64
"""A stream is compacted again once this many more of its steps have closed."""
_RECORDS_PER_TURN, _STEPS_PER_TURN = 2048, 256  # Pushes wait for a turn, so it is kept short.

_steps, _changes, _streams = schema.steps, schema.changes, schema.streams
_STREAMS_DUE = sa.select(_streams.c.id).where(_streams.c.uncompacted >= bindparam("steps"))
_HORIZON = (
    sa.select(_steps.c.step)
    .where(matching(_steps, "stream"), _steps.c.counted)
    .order_by(_steps.c.step.desc())
    .offset(bindparam("keep"))
    .limit(1)
)
_NEXT_STEPS = (
    sa.select(_steps)
    .where(matching(_steps, "stream"), _steps.c.step > bindparam("after"))
    .where(_steps.c.step <= bindparam("horizon"))
    .order_by(_steps.c.step)
    .limit(_STEPS_PER_TURN)
)
_POOLED_VALUES = sa.select(_changes.c.data).where(matching(_changes, "id"))
_DELETE = sa.delete(schema.records).where(matching(schema.records, "id"))
_REPLACE = Upsert(schema.records)


def compact(database: Database, keep: int) -> bool:
    """Compact some steps that are older than the newest `keep`. Return whether any were due."""
    with database.read() as tx:
        due = [row[0] for row in tx.rows(_STREAMS_DUE, steps=EVERY_STEPS)]
    for stream_id in due:
        with database.write() as tx:
            if stream := streams.get(tx, stream_id):
                if not _compact_next_steps(tx, stream, keep):
                    stream.uncompacted = 0
                streams.save(tx, stream)
    return bool(due)


def _compact_next_steps(tx: Transaction, stream: streams.Stream, keep: int) -> bool:
    """Compact the next few steps up to the horizon: the newest step that is not to be kept whole.

    Return whether there were any.
    """
    horizon = tx.value(_HORIZON, stream=stream.id, keep=keep)
    if horizon is None or horizon <= stream.compacted_through:
        return False
    rows = tx.rows(_NEXT_STEPS, stream=stream.id, after=stream.compacted_through, horizon=horizon)
    lineup_of = streams.lineup_cache(tx, stream.id)
    budget = _RECORDS_PER_TURN
    for step in map(Step.from_row, rows):
        # Stop only between steps, because `compacted_through` covers every attempt of a step.
        if budget <= 0 and step.step > stream.compacted_through:
            break
        stream.compacted_through = step.step
        if step.state != State.OPEN:
            counted = lineup_of(step.attempt).counted(step.step, step.reporters)
            parts = [record for _, record in records.sent_by(records.of_step(tx, step), counted)]
            budget -= len(parts)
            if len(parts) > 1:
                _merge(tx, step, parts, sum(1 << sender.number for sender in counted))
    return bool(rows)


def _merge(
    tx: Transaction, step: Step, parts: list[records.StoredRecord], sender_bits: int
) -> None:
    """Turn the first record into one that holds the step's pooled values, and delete the rest."""
    first, *others = parts
    first.data = tx.value(_POOLED_VALUES, id=step.change)
    first.last = any(record.last for record in parts)
    first.time = max(record.time for record in parts)
    first.merged = records.encode_bits(sender_bits)
    tx.run(_REPLACE, **first.to_row())
    tx.run_many(_DELETE, [{"id": record.id} for record in others])

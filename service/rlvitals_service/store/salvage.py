"""Copying what is intact out of a damaged SQLite store.

A step is copied whole or left out, so that no value is pooled from a part of its records. Each read
has a transaction of its own, which damage ends, so no sidecar may be writing to the source.
"""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from rlvitals_service.errors import DamagedDatabaseError
from rlvitals_service.intake import codec, uploads
from rlvitals_service.store import copying, deleting, schema, streams
from rlvitals_service.store.attachments import saving
from rlvitals_service.store.database import Database, Row, Transaction, matching

_tables = schema.metadata.tables.values()
_steps, _records, _changes = schema.steps, schema.records, schema.changes
_ESSENTIAL = (schema.counters, schema.streams)
_SHARED = [table for table in _tables if "stream" not in table.c and table is not schema.deleted]
_samples, _responses = schema.samples, schema.responses
_COPIED_PIECEMEAL = (_steps, _records, _changes, _samples, _responses)
# Blocks are only a cache, which the sidecar builds again.
_OF_STREAM = {
    table: sa.select(table).where(matching(table, "stream"))
    for table in _tables
    if "stream" in table.c and table not in (*_COPIED_PIECEMEAL, schema.blocks)
}
_STEPS = sa.select(_steps).where(matching(_steps, "stream"))
_RECORDS = sa.select(_records).where(matching(_records, "stream", "step", "attempt"))
_CHANGE_IDS = sa.select(_changes.c.id).where(matching(_changes, "stream"))
_CHANGE = sa.select(_changes).where(matching(_changes, "id"))
_SAMPLE_IDS = sa.select(_samples.c.id).where(matching(_samples, "stream"))
_SAMPLE = sa.select(_samples).where(matching(_samples, "id"))
_RESPONSES = sa.select(_responses).where(matching(_responses, "stream", "sample"))
_INSERT = {table: sa.insert(table) for table in _tables}


def salvage(source: Database, target: Database) -> list[str]:
    """Copy into an empty `target`, and describe each thing that had to be left out."""
    losses = []
    with target.write() as writing:
        copying.clear_target(writing)
        for table in _SHARED:
            try:
                with source.read() as reading:
                    _insert(writing, table, reading.rows(sa.select(table)))
            except DamagedDatabaseError:
                if table in _ESSENTIAL:
                    raise DamagedDatabaseError(
                        f"The table `{table.name}` is damaged, and nothing can be read without it. "
                        "Restore a backup."
                    ) from None
                losses.append(f"the table `{table.name}`")
        lost_runs = set()
        for stream in streams.every(writing):
            try:
                lost_steps = _copy_stream(source, writing, stream)
            except DamagedDatabaseError:
                lost_runs.add(stream.run)
                continue
            where = f"in the role {stream.role!r} of {stream.run!r}"
            if lost_steps:
                span = f"from {min(lost_steps)} to {max(lost_steps)}"
                losses.append(f"{len(lost_steps):,} of the steps {span} {where}")
            if not _copy_rollouts(source, writing, stream):
                losses.append(f"some of the rollouts {where}")
            saving.recount(writing, stream.run)
        for run in sorted(lost_runs):
            deleting.delete(writing, run)
            losses.append(f"the whole run {run!r}")
    return losses


def _copy_stream(source: Database, writing: Transaction, stream: streams.Stream) -> set[int]:
    """Return the steps that were left out."""
    with source.read() as reading:
        for table, statement in _OF_STREAM.items():
            _insert(writing, table, reading.rows(statement, stream=stream.id))
        steps = reading.rows(_STEPS, stream=stream.id)
        change_ids = [row[0] for row in reading.rows(_CHANGE_IDS, stream=stream.id)]

    lost_changes, lost_steps = set(), set()
    for change_id in change_ids:
        if change := _read_intact(source, _CHANGE, id=change_id):
            _insert(writing, _changes, change)
        else:
            lost_changes.add(change_id)
    for row in steps:
        step = dict(zip(_steps.c.keys(), row, strict=True))
        records = _read_intact(source, _RECORDS, **step)
        if records is None or step["change"] in lost_changes:
            lost_steps.add(step["step"])
        else:
            _insert(writing, _steps, [row])
            _insert(writing, _records, records)
    stream.packed_through, stream.unpacked = -1, len(steps)
    streams.save(writing, stream)
    return lost_steps


def _copy_rollouts(source: Database, writing: Transaction, stream: streams.Stream) -> bool:
    """Copy each sample whole or not at all. Return whether all were intact."""
    try:
        with source.read() as reading:
            sample_ids = [row[0] for row in reading.rows(_SAMPLE_IDS, stream=stream.id)]
    except DamagedDatabaseError:
        return False
    all_intact = True
    for sample_id in sample_ids:
        try:
            with source.read() as reading:
                (sample,) = reading.rows(_SAMPLE, id=sample_id)
                responses = reading.rows(_RESPONSES, stream=stream.id, sample=sample_id)
                uploads.decode_headers(sample[-1])
                for row in responses:
                    uploads.decode_response(row[-1])
        except DamagedDatabaseError:
            all_intact = False
        else:
            _insert(writing, _samples, [sample])
            _insert(writing, _responses, responses)
    return all_intact


def _read_intact(source: Database, statement: sa.Select[Any], **params: Any) -> list[Row] | None:
    """Rows that hold readings in the column `data`, or None if any of them is damaged."""
    column = statement.selected_columns.keys().index("data")
    try:
        with source.read() as reading:
            rows = reading.rows(statement, **params)
            for row in rows:
                if row[column] is not None:
                    codec.decode(row[column])
    except DamagedDatabaseError:
        return None
    return rows


def _insert(writing: Transaction, table: sa.Table, rows: Iterable[Row]) -> None:
    names = table.c.keys()
    writing.run_many(_INSERT[table], [dict(zip(names, row, strict=True)) for row in rows])

"""A cache of closed steps, a column table per metric, so that a long series is a few reads.

A change to a step deletes its block in the same transaction, and `pack` builds it again later.
"""

import zlib
from collections import defaultdict

import numpy as np
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.steps import State
from rlvitals_service.store import codec, columns, schema, streams
from rlvitals_service.store.database import Database, Transaction, matching

STEPS_PER_BLOCK = 256
_MAX_BYTES = 2**20  # Steps with very many metrics make shorter blocks, to keep each turn short.
_MARKER = ""  # Every block has a row under this name, which no metric can have.

Span = tuple[int, int]

_blocks, _steps, _changes = schema.blocks, schema.steps, schema.changes
_OVERLAPS = sa.and_(
    matching(_blocks, "stream"),
    _blocks.c.last_step >= bindparam("first"),
    _blocks.c.first_step <= bindparam("last"),
)
_READ = (
    sa.select(_blocks.c.first_step, _blocks.c.last_step, _blocks.c.data)
    .where(_OVERLAPS, matching(_blocks, "metric"))
    .order_by(_blocks.c.first_step)
)
_DELETE = sa.delete(_blocks).where(_OVERLAPS)
_INSERT = sa.insert(_blocks)
_BEHIND = sa.select(schema.streams.c.id).where(schema.streams.c.unpacked >= STEPS_PER_BLOCK)
_CANDIDATES = (
    sa.select(_steps.c.step, _steps.c.state, _changes.c.data)
    .outerjoin(_changes, _changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream"), _steps.c.counted)
    .where(_steps.c.step.between(bindparam("first"), bindparam("last")))
    .order_by(_steps.c.step)
    .limit(STEPS_PER_BLOCK)
)


def read(tx: Transaction, stream: int, metric: str, first: int, last: int) -> list[columns.Table]:
    """A metric's packed rows between two steps."""
    tables = []
    for _, _, data in tx.rows(_READ, stream=stream, metric=metric, first=first, last=last):
        table = np.frombuffer(zlib.decompress(data), "<f8").reshape(len(columns.Column), -1).T
        steps = table[:, columns.Column.STEP]
        inside = first <= steps[0] and steps[-1] <= last
        tables.append(table if inside else table[(steps >= first) & (steps <= last)])
    return tables


def gaps(tx: Transaction, stream: int, first: int, last: int) -> list[Span]:
    """The stretches between two steps that no block covers."""
    spans = []
    for start, end, _ in tx.rows(_READ, stream=stream, metric=_MARKER, first=first, last=last):
        spans.append((first, start - 1))
        first = end + 1
    return [(start, end) for start, end in [*spans, (first, last)] if start <= end]


def invalidate(tx: Transaction, stream: streams.Stream, first: int, last: int) -> None:
    if first <= stream.packed_through and tx.run(_DELETE, stream=stream.id, first=first, last=last):
        stream.unpacked += STEPS_PER_BLOCK


def pack(database: Database) -> bool:
    """Build a block for each stream that has enough unpacked steps. Return whether any had."""
    with database.read() as tx:
        behind = [row[0] for row in tx.rows(_BEHIND)]
    for stream_id in behind:
        with database.write() as tx:
            if stream := streams.get(tx, stream_id):
                if not any(_fill(tx, stream, gap) for gap in gaps(tx, stream_id, 0, MAX_INTEGER)):
                    stream.unpacked = 0
                streams.save(tx, stream)
    return bool(behind)


def _fill(tx: Transaction, stream: streams.Stream, gap: Span) -> bool:
    first, last = gap
    rows = tx.rows(_CANDIDATES, stream=stream.id, first=first, last=last)
    if any(state == State.OPEN for _, state, _ in rows):
        return False
    if len(rows) < STEPS_PER_BLOCK and last == MAX_INTEGER:
        return False  # The newest steps wait until they fill a block.

    cells: defaultdict[str, list[columns.Cells]] = defaultdict(list)
    size = 0
    for number, (step, state, data) in enumerate(rows, 1):
        for name, summary in codec.decode(data).stats.items():
            cells[name].append(columns.cells(step, state, summary))
        size += len(data)
        if number == STEPS_PER_BLOCK or size > _MAX_BYTES:
            last = step
            break
    span = {"stream": stream.id, "first_step": first, "last_step": last}
    packed = {name: _compress(columns.table(values)) for name, values in cells.items()}
    packed[_MARKER] = b""
    tx.run_many(_INSERT, [span | {"metric": name, "data": data} for name, data in packed.items()])
    stream.packed_through = max(stream.packed_through, last)
    return True


def _compress(table: columns.Table) -> bytes:
    return zlib.compress(table.T.astype("<f8").tobytes(), 1)

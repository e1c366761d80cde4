"""A cache of closed steps, so that a long series takes few reads.

The log stores all of a step's metrics together, so one metric over 100,000 steps would mean
decoding 100,000 rows. A *block* covers an interval of steps, and has one row for each metric,
which holds a table of `columns`. `series.read` uses blocks where they exist, and steps elsewhere.

A change to a step deletes its block in the same transaction, so a block is never stale.
`pack` builds it again later.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.intake import codec
from rlvitals_service.steps import State
from rlvitals_service.store import columns, pooled_steps, schema, streams
from rlvitals_service.store.database import Database, Transaction, matching

STEPS_PER_BLOCK = 256
_BLOCK_BYTES = 2**20  # Steps with very many metrics make shorter blocks, to keep each turn short.
# Every block has an empty row under this name, which no metric can have. It shows which steps are
# packed, even where the metric that is being read has no values.
_MARKER = ""

Interval = tuple[int, int]
"""A first and a last step, both included."""

_blocks, _steps = schema.blocks, schema.steps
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
_STREAMS_DUE = sa.select(schema.streams.c.id).where(schema.streams.c.unpacked >= STEPS_PER_BLOCK)
_NEXT_COUNTED_STEPS = (
    sa.select(_steps.c.step, _steps.c.state)
    .where(matching(_steps, "stream"), _steps.c.counted)
    .where(_steps.c.step.between(bindparam("first"), bindparam("last")))
    .order_by(_steps.c.step)
    .limit(STEPS_PER_BLOCK)
)


def read(
    tx: Transaction, stream: int, metric: str, first: int, last: int
) -> Iterator[columns.Table]:
    """A metric's rows from `first` to `last`, as far as they are packed: a table for each block."""
    for _, _, data in tx.scan(_READ, stream=stream, metric=metric, first=first, last=last):
        table = np.frombuffer(zlib.decompress(data), "<f8").reshape(len(columns.Column), -1).T
        steps = table[:, columns.Column.STEP]
        inside = first <= steps[0] and steps[-1] <= last
        yield table if inside else table[(steps >= first) & (steps <= last)]


def gaps(tx: Transaction, stream: int, first: int, last: int) -> list[Interval]:
    """The intervals from `first` to `last` that no block covers."""
    intervals = []
    for start, end, _ in tx.rows(_READ, stream=stream, metric=_MARKER, first=first, last=last):
        intervals.append((first, start - 1))
        first = end + 1
    return [(start, end) for start, end in [*intervals, (first, last)] if start <= end]


def invalidate(tx: Transaction, stream: streams.Stream, first: int, last: int) -> None:
    """Delete the blocks that hold any of these steps. The caller must save `stream`."""
    if first <= stream.packed_through and tx.run(_DELETE, stream=stream.id, first=first, last=last):
        stream.unpacked += STEPS_PER_BLOCK  # Enough for `pack` to visit this stream.


def pack(database: Database) -> bool:
    """Build a block for each stream that has enough unpacked steps. Return whether any had."""
    with database.read() as tx:
        due = [row[0] for row in tx.rows(_STREAMS_DUE)]
    for stream_id in due:
        with database.write() as tx:
            if stream := streams.get(tx, stream_id):
                unpacked = gaps(tx, stream_id, 0, MAX_INTEGER)
                if not any(
                    _build_block(tx, stream, gap) for gap in unpacked
                ):  # Stops at the first block.
                    stream.unpacked = 0
                streams.save(tx, stream)
    return bool(due)


def _build_block(tx: Transaction, stream: streams.Stream, gap: Interval) -> bool:
    """Build one block at the start of a gap, if its steps are ready. Return whether they were."""
    first, last = gap
    rows = tx.rows(_NEXT_COUNTED_STEPS, stream=stream.id, first=first, last=last)
    if any(state == State.OPEN for _, state in rows):
        return False
    if len(rows) < STEPS_PER_BLOCK and last == MAX_INTEGER:
        return False  # The newest steps wait until they fill a block.

    by_metric: defaultdict[str, list[bytes]] = defaultdict(list)
    size = 0
    end = rows[-1][0] if len(rows) == STEPS_PER_BLOCK else last
    for step, data in pooled_steps.scan(tx, stream.id, first, end):
        assert data  # None of these steps is open.
        for name, summary in codec.decode_unsliced(data).items():
            by_metric[name].append(columns.row(step.step, step.state, summary))
        size += len(data)
        if size > _BLOCK_BYTES:
            end = step.step
            break
    span = {"stream": stream.id, "first_step": first, "last_step": end}
    packed = {name: _compress(columns.table(values)) for name, values in by_metric.items()}
    packed[_MARKER] = b""
    tx.run_many(_INSERT, [span | {"metric": name, "data": data} for name, data in packed.items()])
    stream.packed_through = max(stream.packed_through, end)
    return True


def _compress(table: columns.Table) -> bytes:
    """Store column after column, because similar values side by side compress better."""
    return zlib.compress(table.T.astype("<f8").tobytes(), 1)

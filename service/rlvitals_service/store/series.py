"""Reading one metric over steps: in total, by rank or by a slice label."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from rlvitals.summary import UNLABELLED, Summary, merge, split
from rlvitals.wire import MAX_INTEGER
from rlvitals_service import launches
from rlvitals_service.intake import codec
from rlvitals_service.spill import SpillBuffers
from rlvitals_service.steps import Sender, State
from rlvitals_service.store import blocks, columns, pooled_steps, records, streams
from rlvitals_service.store.columns import LongTable, Table
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.records import Step, StoredRecord

BY_RANK = "rank"
_TABLE_BYTES_IN_MEMORY = 2**23

T = TypeVar("T")
Parts = list[tuple[int | None, T]]
"""What pools to a step's values, each after its rank."""


@dataclass(frozen=True)
class Window:
    """Some steps of a stream: those that count, or else all those of one `attempt`.

    Launches can share an attempt. `launch` reads it as it was before those after that one.
    """

    stream: int
    first: int = 0
    last: int = MAX_INTEGER
    attempt: int | None = None
    launch: int | None = None


def scan(
    tx: Transaction, window: Window, decode: Callable[[bytes], T], by_rank: bool = False
) -> Iterator[tuple[Step, Parts[T]]]:
    """Each step in order, with its parts.

    An open step has a part for each counted record. A closed step has one pooled part, whose rank
    is None, unless `by_rank` asks for its records. A record that compaction has merged has no rank
    either.

    Args:
        decode: Takes what is wanted from encoded readings. Only that is held for a whole step.
    """
    if window.attempt is not None and window.launch is not None:
        yield from _scan_launch(tx, window, decode, window.attempt, window.launch)
        return
    lineup_of = streams.lineup_cache(tx, window.stream)
    where = (window.stream, window.first, window.last, window.attempt)

    def from_records(steps: Iterable[Step], within: Window) -> Iterator[tuple[Step, Parts[T]]]:
        for step, found in _with_records(tx, within, steps, decode):
            yield step, _parts(found, lineup_of(step.attempt).counted(step.step, step.reporters))

    if by_rank:
        yield from from_records(pooled_steps.without_values(tx, *where), window)
        return
    for step, pooled in pooled_steps.scan(tx, *where):
        if pooled is None:
            yield from from_records([step], replace(window, first=step.step, last=step.step))
        else:
            yield step, [(None, decode(pooled))]


def _scan_launch(
    tx: Transaction, window: Window, decode: Callable[[bytes], T], attempt: int, launch: int
) -> Iterator[tuple[Step, Parts[T]]]:
    """A step's pooled values and state are its latest launch's, so both are worked out afresh."""
    lineup = launches.before_relaunch(streams.senders(tx, window.stream, attempt), launch)
    own = sum(1 << sender.number for sender in lineup.senders)
    steps = pooled_steps.without_values(tx, window.stream, window.first, window.last, attempt)
    for step, found in _with_records(tx, window, (s for s in steps if s.reporters & own), decode):
        counted = lineup.counted(step.step, step.reporters)
        if parts := _parts(found, counted):
            is_whole = lineup.progress(step.step, counted).whole >= counted[0].world_size
            step.state = State.COMPLETE if is_whole else State.PARTIAL
            yield step, parts


def _with_records(
    tx: Transaction, window: Window, steps: Iterable[Step], decode: Callable[[bytes], T]
) -> Iterator[tuple[Step, list[tuple[StoredRecord, T]]]]:
    """Each of these steps of the window, with its records and what `decode` takes from each."""
    stored = records.of_steps(tx, window.stream, window.first, window.last)
    record = next(stored, None)
    for step in steps:
        found = []
        while record is not None and record.step <= step.step:
            if record.step == step.step and record.attempt == step.attempt:
                found.append((record, decode(record.data)))
                if record.seq is not None:
                    record.data = b""  # Only records without `seq` are put in order by their data.
            record = next(stored, None)
        yield step, found


def _parts(found: list[tuple[StoredRecord, T]], senders: Iterable[Sender]) -> Parts[T]:
    decoded = {record.id: value for record, value in found}
    ranked = records.sent_by([record for record, _ in found], senders)
    return [(None if each.merged else rank, decoded[each.id]) for rank, each in ranked]


def read(tx: Transaction, window: Window, metric: str, by: str | None = None) -> dict[str, Table]:
    """A table in step order for each value of `by`. Without `by`, one under `UNLABELLED`."""
    tables = read_long(tx, window, metric, by)
    return {value: table.rows(0, len(table)) for value, table in tables.items()}


def read_long(tx: Transaction, window: Window, metric: str, by: str | None) -> dict[str, LongTable]:
    """Like `read`, for tables that may not fit in memory. They outlast the transaction."""
    rows = SpillBuffers[str](_TABLE_BYTES_IN_MEMORY)

    def add_blocks(first: int, last: int) -> None:
        for table in blocks.read(tx, window.stream, metric, first, last) if first <= last else ():
            if len(table):
                rows.append(UNLABELLED, table.astype(float, copy=False).tobytes())

    if by is not None or window.attempt is not None:
        _add_steps(rows, tx, window, metric, by)  # Blocks hold only counted steps, unsplit.
    else:
        unread = window.first
        for first, last in blocks.gaps(tx, window.stream, window.first, window.last):
            add_blocks(unread, first - 1)
            _add_steps(rows, tx, Window(window.stream, first, last), metric, None)
            unread = last + 1
        add_blocks(unread, window.last)
    return {value: LongTable(rows, value) for value in rows}


def _add_steps(
    rows: SpillBuffers[str], tx: Transaction, window: Window, metric: str, by: str | None
) -> None:
    decode = partial(codec.decode_metric, metric=metric, with_slices=by not in (None, BY_RANK))
    for step, parts in scan(tx, window, decode, by == BY_RANK):
        grouped: defaultdict[str, list[Summary]] = defaultdict(list)
        for rank, summary in parts:
            if summary is None:
                continue
            if by is None or by == BY_RANK:
                grouped[UNLABELLED if by is None or rank is None else str(rank)].append(summary)
            else:
                for value, part in split(summary, by).items():
                    grouped[value].append(part)
        for value, summaries in grouped.items():
            rows.append(value, columns.row(step.step, step.state, merge(summaries)))

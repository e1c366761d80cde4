"""Reading one metric over steps: in total, by rank or by a slice label."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.summary import UNLABELLED, Summary, merge, split
from rlvitals.wire import MAX_INTEGER
from rlvitals_service import launches
from rlvitals_service.intake import codec
from rlvitals_service.steps import State
from rlvitals_service.store import blocks, columns, records, schema, streams
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.records import Step

BY_RANK = "rank"

_steps, _changes = schema.steps, schema.changes
_WITH_POOLED_VALUES = (
    sa.select(_steps, _changes.c.data)
    .outerjoin(_changes, _changes.c.id == _steps.c.change)
    .where(matching(_steps, "stream"), _steps.c.step.between(bindparam("first"), bindparam("last")))
    .order_by(_steps.c.step)
)
_COUNTED = _WITH_POOLED_VALUES.where(_steps.c.counted)
_OF_ATTEMPT = _WITH_POOLED_VALUES.where(matching(_steps, "attempt"))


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
    tx: Transaction, window: Window, by_rank: bool = False
) -> Iterator[tuple[Step, list[tuple[int | None, bytes]]]]:
    """Each step in order, with the encoded readings that pool to its values.

    Each part is a rank and its readings. An open step has a part for each counted record. A closed
    step has one pooled part, whose rank is None, unless `by_rank` asks for its records. A record
    that compaction has merged has no rank either.
    """
    if window.attempt is not None and window.launch is not None:
        yield from _scan_launch(tx, window, window.attempt, window.launch)
        return
    lineup_of = streams.lineup_cache(tx, window.stream)
    statement = _COUNTED if window.attempt is None else _OF_ATTEMPT
    for row in tx.scan(statement, **vars(window)):
        step = Step.from_row(row[:-1])
        if step.state != State.OPEN and not by_rank:
            yield step, [(None, row[-1])]
        else:
            counted = lineup_of(step.attempt).counted(step.step, step.reporters)
            ranked = records.sent_by(records.of_step(tx, step), counted)
            yield step, [(None if each.merged else rank, each.data) for rank, each in ranked]


def _scan_launch(
    tx: Transaction, window: Window, attempt: int, launch: int
) -> Iterator[tuple[Step, list[tuple[int | None, bytes]]]]:
    """A step's pooled values and state are its latest launch's, so both are worked out afresh."""
    lineup = launches.before_relaunch(streams.senders(tx, window.stream, attempt), launch)
    own = sum(1 << sender.number for sender in lineup.senders)
    for row in tx.scan(_OF_ATTEMPT, **vars(window)):
        step = Step.from_row(row[:-1])
        counted = lineup.counted(step.step, step.reporters) if step.reporters & own else []
        if counted and (ranked := records.sent_by(records.of_step(tx, step), counted)):
            is_whole = lineup.progress(step.step, counted).whole >= counted[0].world_size
            step.state = State.COMPLETE if is_whole else State.PARTIAL
            yield step, [(None if each.merged else rank, each.data) for rank, each in ranked]


def read(tx: Transaction, window: Window, metric: str, by: str | None = None) -> dict[str, Table]:
    """A table in step order for each value of `by`. Without `by`, one under `UNLABELLED`."""
    if by is not None or window.attempt is not None:
        return _read_steps(tx, window, metric, by)  # Blocks hold only counted steps, unsplit.
    tables = blocks.read(tx, window.stream, metric, window.first, window.last)
    for first, last in blocks.gaps(tx, window.stream, window.first, window.last):
        tables += _read_steps(tx, Window(window.stream, first, last), metric, None).values()
    tables = sorted(filter(len, tables), key=lambda table: float(table[0, Column.STEP]))
    return {UNLABELLED: np.concatenate(tables)} if tables else {}


def _read_steps(tx: Transaction, window: Window, metric: str, by: str | None) -> dict[str, Table]:
    cells: defaultdict[str, list[columns.Cells]] = defaultdict(list)
    for step, parts in scan(tx, window, by == BY_RANK):
        grouped: defaultdict[str, list[Summary]] = defaultdict(list)
        for rank, data in parts:
            if (summary := codec.decode_metric(data, metric)) is None:
                continue
            if by is None or by == BY_RANK:
                grouped[UNLABELLED if by is None or rank is None else str(rank)].append(summary)
            else:
                for value, part in split(summary, by).items():
                    grouped[value].append(part)
        for value, summaries in grouped.items():
            cells[value].append(columns.cells(step.step, step.state, merge(summaries)))
    return {value: columns.table(rows) for value, rows in cells.items()}

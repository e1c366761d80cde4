"""The log of changes to steps.

`closing` adds an entry whenever a step closes, is amended or stops counting. Alerts and exporters
are its *followers*: each reads it in order, from its own stored position. An entry holds the step's
values as they were then, so a follower that is catching up sees what a live one would have seen.

There is one exception, so that a thousand late ranks do not leave a thousand copies of their step.
In a step of many senders, an entry that only added late records is deleted if the step is amended
again within seconds.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from heapq import merge
from itertools import islice
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.catalog import with_derived
from rlvitals.readings import Readings
from rlvitals.summary import Summary
from rlvitals_service.intake import codec
from rlvitals_service.steps import State
from rlvitals_service.store import schema
from rlvitals_service.store.database import Row, Transaction, Upsert, if_small, matching

T = TypeVar("T")


class Kind(str, Enum):
    """What an entry says about its step. The values are stored."""

    CLOSED = "closed"
    """A counted step became complete or partial. A step that is redone closes again."""
    AMENDED = "amended"
    """A closed step's values or state changed. The entry holds all of the new values."""
    ROLLBACK = "rollback"
    """What was logged for this step and all later ones no longer counts. `attempt` undid it."""
    REPLACED = "replaced"
    """What was logged for this one step no longer counts, as when an evaluation is repeated."""
    UNCOUNTED = "uncounted"
    """A step closed that was already superseded. Followers have nothing to do."""


class Change(msgspec.Struct):
    """An entry of the log.

    Attributes:
        id: Its position. Ids rise, but have gaps, because all tables share one counter.
        at: When the sidecar logged it.
        time: When the step's last record was measured, by its sender's clock if it said so.
        data: The step's pooled values, encoded. None for a rollback or a replacement.
    """

    id: int
    stream: int
    step: int
    attempt: int
    kind: Kind
    state: State
    at: float
    time: float
    data: bytes | None
    run: str
    role: str

    def readings(self) -> Readings:
        """The step's pooled values as they were at this change."""
        return codec.decode(self.data) if self.data else Readings()

    def summaries(self) -> dict[str, Summary]:
        """The pooled summaries, with the derived metrics."""
        return with_derived(self.readings().stats)


class Span(msgspec.Struct):
    """The lowest and highest of a role's steps that changed."""

    run: str
    role: str
    first: int
    last: int


_changes, _streams, _follower_state = schema.changes, schema.streams, schema.follower_state
_COLUMNS = [if_small(column) if column.name == "data" else column for column in _changes.c]
_AFTER = (
    sa.select(*_COLUMNS, _streams.c.run, _streams.c.role)
    .join(_streams, _streams.c.id == _changes.c.stream)
    .where(_changes.c.id > bindparam("after"))
    .order_by(_changes.c.id)
    .limit(bindparam("limit"))
)
_STREAM_AFTER = _AFTER.where(matching(_changes, "stream"))
_DATA = sa.select(_changes.c.data).where(matching(_changes, "id"))
# The `+ 0` makes the query planner start from the few new entries, and not from every stream.
_SPANS = (
    sa.select(
        _streams.c.run, _streams.c.role, sa.func.min(_changes.c.step), sa.func.max(_changes.c.step)
    )
    .join_from(_changes, _streams, _streams.c.id == _changes.c.stream + sa.literal_column("0"))
    .where(_changes.c.id > bindparam("after"))
    .group_by(_streams.c.run, _streams.c.role)
)
_HEAD = sa.select(sa.func.max(_changes.c.id))
_STATE_KEY = matching(_follower_state, "follower", "run", "key")
_LOAD = sa.select(_follower_state.c.data).where(_STATE_KEY)
_LOAD_ALL = sa.select(_follower_state.c.run, _follower_state.c.key, _follower_state.c.data).where(
    matching(_follower_state, "follower")
)
_SAVE = Upsert(_follower_state)
_FORGET = sa.delete(_follower_state).where(_STATE_KEY)


def read(tx: Transaction, after: int, limit: int, stream: int | None = None) -> list[Change]:
    """The entries past a position, oldest first, of all streams or of one."""
    return list(scan(tx, after, limit, stream))


def scan(tx: Transaction, after: int, limit: int, stream: int | None = None) -> Iterator[Change]:
    """Like `read`, but a large entry's values are read only when it is reached."""
    statement = _AFTER if stream is None else _STREAM_AFTER
    for change in map(_from_row, tx.rows(statement, after=after, limit=limit, stream=stream)):
        change.data = change.data or data_of(tx, change.id)
        yield change


def data_of(tx: Transaction, entry_id: int | None) -> bytes | None:
    """An entry's encoded values, for a query that left them out because they are large."""
    data: bytes | None = tx.value(_DATA, id=entry_id)
    return data


def scan_streams(
    tx: Transaction, streams: Iterable[int], after: int, limit: int
) -> Iterator[Change]:
    """The next entries of several streams, such as all of a run's roles, in the log's order."""
    scans = [scan(tx, after, limit, stream) for stream in streams]
    return islice(merge(*scans, key=lambda change: change.id), limit)


def spans_after(tx: Transaction, after: int) -> list[Span]:
    """Which steps of which roles have changed since a position."""
    return [Span(*row) for row in tx.rows(_SPANS, after=after)]


def head(tx: Transaction) -> int:
    """The position of the newest entry."""
    return int(tx.value(_HEAD) or 0)


class Follower:
    """A reader of the log: its stored position, and what it remembers about each run.

    To handle each entry exactly once, `save` and `advance` in the same transaction.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def position(self, tx: Transaction) -> int:
        """The id of the last entry that it has handled."""
        return tx.counter(f"position:{self.name}")

    def advance(self, tx: Transaction, position: int) -> None:
        tx.set_counter(f"position:{self.name}", position)

    def load(self, tx: Transaction, run: str, key: str, kind: type[T]) -> T | None:
        data = tx.value(_LOAD, follower=self.name, run=run, key=key)
        return None if data is None else msgspec.msgpack.decode(data, type=kind)

    def load_all(self, tx: Transaction, kind: type[T]) -> dict[tuple[str, str], T]:
        """Everything that it remembers, by run and key."""
        rows = tx.rows(_LOAD_ALL, follower=self.name)
        return {(run, key): msgspec.msgpack.decode(data, type=kind) for run, key, data in rows}

    def save(self, tx: Transaction, run: str, key: str, state: Any) -> None:
        tx.run(_SAVE, follower=self.name, run=run, key=key, data=msgspec.msgpack.encode(state))

    def forget(self, tx: Transaction, run: str, key: str) -> None:
        tx.run(_FORGET, follower=self.name, run=run, key=key)


def _from_row(row: Row) -> Change:
    change = Change(*row)
    change.kind, change.state = Kind(change.kind), State(change.state)
    return change

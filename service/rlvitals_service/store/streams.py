"""Streams, each one role of one run, and the processes that send to them."""

from collections.abc import Callable
from functools import cache

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service import launches
from rlvitals_service.steps import Sender, StepRange
from rlvitals_service.store import schema
from rlvitals_service.store.database import Row, Transaction, Upsert, matching


class Contents(msgspec.Struct):
    """What a stream holds. It is stored by field name, so a renamed field keeps its old `name`.

    Attributes:
        resumes: Every attempt, with the step at which it resumed. See `steps.ResumeSteps`.
        unpooled: The metrics that came as averages without counts.
        imported: Whether the latest push was history from a file, whose alerts notify nobody.
        labels: The names of the slice labels.
        senders_version: Changes whenever its senders may have. See `sender_cache`.
        import_began: The log's head when the latest import began.
        import_ended: Its head when live pushes took over from that import.
    """

    resumes: dict[int, int | None] = {}
    metrics: set[str] = set()
    unpooled: set[str] = set()
    imported: bool = False
    labels: set[str] = set()
    senders_version: int = 0
    import_began: int = 0
    import_ended: int = 0

    def is_history(self, position: int | None = None) -> bool:
        """Whether an entry of the log came from a file. With no position, the latest push."""
        if position is None:
            return self.imported
        return self.import_began < position and (self.imported or position <= self.import_ended)


class Stream(msgspec.Struct):
    """One role of one run: a row of `streams`.

    Attributes:
        heard_at: When its latest push or heartbeat was stored.
        packed_through: No block holds a step above this.
        unpacked: Roughly how many closed steps are waiting to be packed into blocks.
        compacted_through: Compaction has dealt with every step up to this one.
        uncompacted: How many steps have closed since compaction last caught up.
    """

    id: int
    run: str
    role: str
    created_at: float
    heard_at: float
    packed_through: int = -1
    unpacked: int = 0
    compacted_through: int = -1
    uncompacted: int = 0
    contents: Contents = msgspec.field(default_factory=Contents)


Heard = tuple[int, str, float]
"""A stream's id, its run, and its `heard_at`."""

_streams, _senders = schema.streams, schema.senders
_ALL = sa.select(_streams).order_by(_streams.c.run, _streams.c.role)
_BY_NAME = sa.select(_streams).where(matching(_streams, "run", "role"))
_BY_ID = sa.select(_streams).where(matching(_streams, "id"))
_OF_RUN = _ALL.where(matching(_streams, "run"))
_RUNS_HEARD_SINCE = sa.select(_streams.c.run).where(_streams.c.heard_at >= bindparam("since"))
_LAST_HEARD = sa.select(_streams.c.id, _streams.c.run, _streams.c.heard_at)
_SAVE = Upsert(_streams, fixed=("run", "role"))
SENDER_COLUMNS = [_senders.c[name] for name in Sender.__struct_fields__]
_SENDERS = (
    sa.select(*SENDER_COLUMNS)
    .where(matching(_senders, "stream", "attempt"))
    .order_by(_senders.c.number)
)
_ONE_SENDER = _SENDERS.where(matching(_senders, "number"))
_working = _senders.alias()
_LATEST_WITH_RECORDS = (
    sa.select(_working.c.attempt)
    .where(_working.c.stream == bindparam("stream"), _working.c.high_step >= 0)
    .order_by(_working.c.attempt.desc())
    .limit(1)
)
_SENDERS_FROM = sa.select(*SENDER_COLUMNS).where(
    matching(_senders, "stream"), _senders.c.attempt >= bindparam("attempt")
)
_NEXT_TO_FALL_SILENT = sa.select(sa.func.min(_senders.c.heard_at)).where(
    matching(_senders, "stream"), _senders.c.heard_at >= bindparam("since")
)

_decode_gaps = msgspec.msgpack.Decoder(list[StepRange]).decode
_decode_contents = msgspec.msgpack.Decoder(Contents).decode


def find(tx: Transaction, run: str, role: str) -> Stream | None:
    return next(map(_from_row, tx.rows(_BY_NAME, run=run, role=role)), None)


def get(tx: Transaction, stream_id: int) -> Stream | None:
    return next(map(_from_row, tx.rows(_BY_ID, id=stream_id)), None)


def of_run(tx: Transaction, run: str) -> list[Stream]:
    return [_from_row(row) for row in tx.rows(_OF_RUN, run=run)]


def every(tx: Transaction) -> list[Stream]:
    """All streams, ordered by run and role."""
    return [_from_row(row) for row in tx.rows(_ALL)]


def runs_heard_since(tx: Transaction, since: float) -> list[str]:
    """The names of the runs with a push or heartbeat since then, in order."""
    return sorted({run for (run,) in tx.rows(_RUNS_HEARD_SINCE, since=since)})


def last_heard(tx: Transaction) -> list[Heard]:
    """Every stream, in no order. This is far cheaper than reading them whole."""
    return tx.rows(_LAST_HEARD)


def next_to_fall_silent(tx: Transaction, stream_id: int, silent_before: float) -> float | None:
    """The oldest `heard_at` among a stream's senders that are not yet silent."""
    heard_at: float | None = tx.value(_NEXT_TO_FALL_SILENT, stream=stream_id, since=silent_before)
    return heard_at


def save(tx: Transaction, stream: Stream) -> None:
    contents = msgspec.msgpack.encode(stream.contents)
    tx.run(_SAVE, **msgspec.structs.asdict(stream) | {"contents": contents})


def senders(tx: Transaction, stream_id: int, attempt: int) -> list[Sender]:
    return [sender_from_row(row) for row in tx.rows(_SENDERS, stream=stream_id, attempt=attempt)]


def sender(tx: Transaction, stream_id: int, attempt: int, number: int) -> Sender:
    (row,) = tx.rows(_ONE_SENDER, stream=stream_id, attempt=attempt, number=number)
    return sender_from_row(row)


def current_senders(tx: Transaction, stream: Stream, silent_before: float) -> list[Sender]:
    """The processes that say how a stream is doing. See `launches.current_senders`."""
    attempt = tx.value(_LATEST_WITH_RECORDS, stream=stream.id) or 0
    rows = tx.rows(_SENDERS_FROM, stream=stream.id, attempt=attempt)
    return launches.current_senders([sender_from_row(row) for row in rows], silent_before)


def has_closed(tx: Transaction, stream: Stream, silent_before: float) -> bool:
    return all(each.closed for each in current_senders(tx, stream, silent_before))


def lineup_cache(tx: Transaction, stream_id: int) -> Callable[[int], launches.Lineup]:
    """A function from an attempt to its senders, which reads each attempt only once."""
    return cache(lambda attempt: launches.Lineup(senders(tx, stream_id, attempt)))


def sender_from_row(row: Row) -> Sender:
    sender = Sender(*row)
    if row[-1] is not None:
        sender.gaps = _decode_gaps(row[-1])
    return sender


def _from_row(row: Row) -> Stream:
    stream = Stream(*row)
    stream.contents = _decode_contents(row[-1])
    return stream

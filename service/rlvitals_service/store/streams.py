"""Streams, each one role of one run, and the processes that send to them."""

from collections.abc import Callable
from functools import cache, partial

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service.steps import Sender
from rlvitals_service.store import schema
from rlvitals_service.store.database import Row, Transaction, Upsert, matching


class Contents(msgspec.Struct):
    """What a stream holds.

    Attributes:
        resumes: Every attempt, with the lowest step that it marked `last`.
        sliced: The metrics that have a slice.
        slices: Hashes of the labels and values seen in the window that starts at `slices_from`.
    """

    resumes: dict[int, int | None] = {}
    metrics: set[str] = set()
    unpooled: set[str] = set()
    imported: bool = False
    labels: set[str] = set()
    sliced: set[str] = set()
    slices: set[int] = set()
    slices_from: int = 0


class Stream(msgspec.Struct):
    """A row of `streams`.

    Attributes:
        packed_through: No block holds a step above this.
        unpacked: Roughly how many closed steps are waiting to be packed into blocks.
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


_streams, _senders = schema.streams, schema.senders
_ALL = sa.select(_streams).order_by(_streams.c.run, _streams.c.role)
_BY_NAME = sa.select(_streams).where(matching(_streams, "run", "role"))
_BY_ID = sa.select(_streams).where(matching(_streams, "id"))
_OF_RUN = _ALL.where(matching(_streams, "run"))
_HEARD_SINCE = _ALL.where(_streams.c.heard_at >= bindparam("since"))
_SAVE = Upsert(_streams, fixed=("run", "role"))
SENDER_COLUMNS = [_senders.c[name] for name in Sender.__struct_fields__]
_SENDERS = sa.select(*SENDER_COLUMNS).where(matching(_senders, "stream", "attempt"))

_decode_contents = msgspec.msgpack.Decoder(Contents).decode


def find(tx: Transaction, run: str, role: str) -> Stream | None:
    return next(map(_stream, tx.rows(_BY_NAME, run=run, role=role)), None)


def get(tx: Transaction, stream_id: int) -> Stream | None:
    return next(map(_stream, tx.rows(_BY_ID, id=stream_id)), None)


def of_run(tx: Transaction, run: str) -> list[Stream]:
    return [_stream(row) for row in tx.rows(_OF_RUN, run=run)]


def heard_since(tx: Transaction, since: float = 0.0) -> list[Stream]:
    """The streams with a push or heartbeat since then, ordered by run and role."""
    return [_stream(row) for row in tx.rows(_HEARD_SINCE, since=since)]


def save(tx: Transaction, stream: Stream) -> None:
    contents = msgspec.msgpack.encode(stream.contents)
    tx.run(_SAVE, **msgspec.structs.asdict(stream) | {"contents": contents})


def senders(tx: Transaction, stream_id: int, attempt: int) -> list[Sender]:
    return [Sender(*row) for row in tx.rows(_SENDERS, stream=stream_id, attempt=attempt)]


def sender_cache(tx: Transaction, stream_id: int) -> Callable[[int], list[Sender]]:
    """`senders` by attempt, each read once."""
    return cache(partial(senders, tx, stream_id))


def _stream(row: Row) -> Stream:
    stream = Stream(*row)
    stream.contents = _decode_contents(row[-1])
    return stream

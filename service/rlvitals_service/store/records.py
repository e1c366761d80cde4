"""The rows of steps and of the records that make them up, and how records are pooled."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.readings import Readings, pool
from rlvitals_service.steps import Sender, State
from rlvitals_service.store import codec, schema
from rlvitals_service.store.database import Row, Transaction, matching

_POOLED_AT_ONCE = 16


def to_bits(senders: int) -> bytes:
    return senders.to_bytes((senders.bit_length() + 7) // 8, "little")


class Step(msgspec.Struct, gc=False):
    """A row of `steps`.

    Attributes:
        reporters: A bit for each sender that reported it.
        finished_at: When the first rank finished it.
        announced: If followers know it as closed, the newest `started` among its senders then.
        tallied: The id of its last record that is in the stream's totals.
    """

    stream: int
    step: int
    attempt: int
    state: int = State.OPEN
    counted: bool = False
    reporters: int = 0
    finished_at: float | None = None
    announced: float | None = None
    change: int | None = None
    tallied: int = 0

    @classmethod
    def from_row(cls, row: Row) -> "Step":
        step = cls(*row)
        step.counted = bool(step.counted)
        step.reporters = int.from_bytes(row[5], "little")
        return step

    def to_row(self) -> dict[str, Any]:
        row = msgspec.structs.asdict(self)
        row["state"] = int(self.state)
        row["reporters"] = to_bits(self.reporters)
        return row


class Record(msgspec.Struct, gc=False):
    """A row of `records`, with its readings if they are at hand.

    Attributes:
        merged: If compaction made it, a bit for each sender whose records it holds.
    """

    id: int
    stream: int
    step: int
    attempt: int
    sender: int
    seq: int | None
    last: bool
    time: float
    data: bytes
    merged: bytes | None = None
    decoded: Readings | None = None

    def readings(self) -> Readings:
        return self.decoded or codec.decode(self.data)

    def to_row(self) -> dict[str, Any]:
        row = msgspec.structs.asdict(self)
        row["last"] = bool(self.last)
        return row


_OF_STEP = sa.select(schema.records).where(matching(schema.records, "stream", "step", "attempt"))
_records = schema.records
_IN_RANGE = sa.and_(
    matching(_records, "stream"), _records.c.step.between(bindparam("first"), bindparam("last"))
)
_NTH_STEP = (
    sa.select(_records.c.step)
    .where(_IN_RANGE)
    .order_by(_records.c.step)
    .offset(bindparam("n"))
    .limit(1)
)
_OF_STEPS = sa.select(_records).where(_IN_RANGE).order_by(_records.c.step, _records.c.id)


def of_next_steps(tx: Transaction, stream: int, first: int, last: int, about: int) -> list[Record]:
    """The records of whole steps from `first` on: `about` that many, or all up to `last`."""
    end = tx.value(_NTH_STEP, stream=stream, first=first, last=last, n=about)
    rows = tx.rows(_OF_STEPS, stream=stream, first=first, last=last if end is None else end)
    return [Record(*row) for row in rows]


def of_step(tx: Transaction, step: Step) -> list[Record]:
    rows = tx.rows(_OF_STEP, stream=step.stream, step=step.step, attempt=step.attempt)
    return [Record(*row) for row in rows]


def sent_by(records: Iterable[Record], senders: Iterable[Sender]) -> list[tuple[int, Record]]:
    """These senders' records with their ranks, in an order that arrival does not affect."""
    ranks = {sender.number: sender.rank for sender in senders}
    ranked = [(ranks[record.sender], record) for record in records if record.sender in ranks]
    if any(record.merged for _, record in ranked):
        # A merged record can't be taken apart, so it stops counting when any of its senders does.
        gone = ~sum(1 << number for number in ranks)
        ranked = [p for p in ranked if not int.from_bytes(p[1].merged or b"", "little") & gone]
    return sorted(ranked, key=lambda pair: (pair[0], pair[1].seq or 0, pair[1].data))


def pooled(records: Sequence[Record]) -> Readings:
    """Pool a few at a time, so that a thousand ranks' records are never all decoded at once."""
    so_far: list[Readings] = []
    for at in range(0, len(records), _POOLED_AT_ONCE):
        so_far = [pool(so_far + [each.readings() for each in records[at : at + _POOLED_AT_ONCE]])]
    return pool(so_far)

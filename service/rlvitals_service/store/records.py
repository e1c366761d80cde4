"""The rows of steps and of the records that make them up, and how records are pooled."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.readings import Readings, pool
from rlvitals_service.intake import codec
from rlvitals_service.steps import Sender, State
from rlvitals_service.store import schema
from rlvitals_service.store.database import Row, Transaction, if_small, matching

POOLED_AT_ONCE = 16
_REPORTERS_COLUMN = schema.steps.c.keys().index("reporters")


def encode_bits(senders: int) -> bytes:
    """Store a set of senders, in which bit n stands for the sender whose `number` is n."""
    return senders.to_bytes((senders.bit_length() + 7) // 8, "little")


def decode_bits(data: bytes | None) -> int:
    return int.from_bytes(data or b"", "little")


class Step(msgspec.Struct, gc=False):
    """One step of one attempt: a row of `steps`.

    Attributes:
        counted: Whether reads show it: no later attempt or process has superseded it.
        reporters: A bit for each sender that reported it.
        finished_at: When the first rank finished it. The timeout for the others runs from then.
        announced: None unless the log says that it is closed and counts. Then it is the newest
            `began` among the senders that closed it, which tells a relaunch from a late record.
        change: The id of the log entry that holds its pooled values, once it has closed.
        tallied: The id of the last of its records that has been added to the stream's totals.
        replaceable: Whether that entry only added late records to a step of many senders. The
            step's next entry may then delete it.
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
    replaceable: bool = False

    @classmethod
    def from_row(cls, row: Row) -> "Step":
        step = cls(*row)
        step.counted, step.replaceable = bool(step.counted), bool(step.replaceable)
        step.reporters = decode_bits(row[_REPORTERS_COLUMN])
        return step

    def reopen(self) -> None:
        """Wait for its ranks again, with a fresh timeout."""
        self.state, self.finished_at = State.OPEN, None

    def to_row(self) -> dict[str, Any]:
        row = msgspec.structs.asdict(self)
        row["state"] = int(self.state)
        row["reporters"] = encode_bits(self.reporters)
        return row


class StoredRecord(msgspec.Struct, gc=False):
    """A `wire.Record` as a row of `records`.

    Attributes:
        sender: The `number` of its sender.
        data: Its readings, encoded by `codec`.
        merged: If compaction made it, a bit for each sender whose records it holds.
        decoded: Its readings, if it has only just arrived. This is not a column.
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


_records = schema.records
_OF_STEP = sa.select(_records).where(matching(_records, "stream", "step", "attempt"))
_IN_RANGE = sa.and_(
    matching(_records, "stream"), _records.c.step.between(bindparam("first"), bindparam("last"))
)
_STEP_OF_NTH_RECORD = (
    sa.select(_records.c.step)
    .where(_IN_RANGE)
    .order_by(_records.c.step)
    .offset(bindparam("n"))
    .limit(1)
)
_OF_STEPS = (
    sa.select(*(if_small(column) if column.name == "data" else column for column in _records.c))
    .where(_IN_RANGE)
    .order_by(_records.c.step)
)
_OF_STEPS_AS_STORED = _OF_STEPS.order_by(_records.c.id)
_DATA = sa.select(_records.c.data).where(matching(_records, "id"))


def of_steps(tx: Transaction, stream: int, first: int, last: int) -> Iterator[StoredRecord]:
    """The records of every attempt at these steps, in step order, and read as they are needed."""
    return _scan(tx, _OF_STEPS, stream, first, last)


def of_next_steps(
    tx: Transaction, stream: int, first: int, last: int, about: int
) -> Iterator[StoredRecord]:
    """The records of whole steps from `first` on: `about` that many, or all up to `last`.

    Those of one step come in the order in which they were stored.
    """
    end = tx.value(_STEP_OF_NTH_RECORD, stream=stream, first=first, last=last, n=about)
    return _scan(tx, _OF_STEPS_AS_STORED, stream, first, last if end is None else end)


def _scan(
    tx: Transaction, statement: sa.Select[Any], stream: int, first: int, last: int
) -> Iterator[StoredRecord]:
    for row in tx.scan(statement, stream=stream, first=first, last=last):
        record = StoredRecord(*row)
        record.data = record.data or tx.value(_DATA, id=record.id)
        yield record


def of_step(tx: Transaction, step: Step) -> list[StoredRecord]:
    rows = tx.rows(_OF_STEP, stream=step.stream, step=step.step, attempt=step.attempt)
    return [StoredRecord(*row) for row in rows]


def sent_by(
    records: Iterable[StoredRecord], senders: Iterable[Sender]
) -> list[tuple[int, StoredRecord]]:
    """These senders' records, each after its rank.

    The order does not depend on arrival, so that floating-point sums come out the same every time.
    """
    ranks = {sender.number: sender.rank for sender in senders}
    ranked = [(ranks[record.sender], record) for record in records if record.sender in ranks]
    if any(record.merged for _, record in ranked):
        # A merged record can't be taken apart, so it stops counting when any of its senders does.
        others = ~sum(1 << number for number in ranks)
        ranked = [(rank, each) for rank, each in ranked if not decode_bits(each.merged) & others]
    return sorted(ranked, key=lambda pair: (pair[0], pair[1].seq or 0, pair[1].data))


def pooled(records: Sequence[StoredRecord]) -> Readings:
    """Pool a few at a time, so that a thousand ranks' records are never all decoded at once."""
    so_far: list[Readings] = []
    for offset in range(0, len(records), POOLED_AT_ONCE):
        chunk = records[offset : offset + POOLED_AT_ONCE]
        so_far = [pool(so_far + [record.readings() for record in chunk])]
    return pool(so_far)

"""Finding the sender of each push, and giving a number to each new one.

A commit may hold pushes from a thousand ranks, so their senders are read and saved together.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import inf
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals import wire
from rlvitals_service import launches
from rlvitals_service.intake import limits
from rlvitals_service.numbering import Numbering
from rlvitals_service.steps import Sender
from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Transaction, Upsert, matching
from rlvitals_service.store.sender_cache import Filed, KnownSenders

_RANKS_PER_QUERY = 256
_RANK_PARAMETERS = [f"rank{index}" for index in range(_RANKS_PER_QUERY)]

_senders = schema.senders
_HIGHEST_NUMBER = sa.select(sa.func.max(_senders.c.number)).where(
    matching(_senders, "stream", "attempt")
)
_began = _senders.c.started + _senders.c.clock_offset
_FILED = (
    sa.select(
        _senders.c.attempt,
        _senders.c.given_attempt,
        sa.func.min(sa.case((_senders.c.high_step >= 0, _began))),
        sa.func.max(_began),
    )
    .where(matching(_senders, "stream"))
    .group_by(_senders.c.attempt, _senders.c.given_attempt)
)
_SAVE = Upsert(_senders, fixed=("rank", "started"))


class SenderHistory(msgspec.Struct, omit_defaults=True):
    """What only a sender's own pushes need to know of its earlier ones. Stored by field name.

    Attributes:
        numbering: Only for a sender that promised to number its records without gaps.
        last_end: The id of its latest record that ended a step.
        redone: If that record ended an old step again, the step, and the `last_end` before it.
        rolled_back: Whether the sidecar saw it roll back, and gave its later records a new sender.
    """

    numbering: Numbering | None = None
    last_end: int = 0
    redone: tuple[int, int] | None = None
    rolled_back: bool = False


class RosterEntry(msgspec.Struct, gc=False):
    """A sender, and the ranges of `seq` that it has delivered, as `has_seq` reads them."""

    sender: Sender
    seen: list[int]
    history: SenderHistory


_encode = msgspec.msgpack.Encoder().encode
_decode_seen = msgspec.msgpack.Decoder(list[int]).decode
_decode_history = msgspec.msgpack.Decoder(SenderHistory).decode


class Roster:
    """The senders of some pushes to one stream, for the length of one transaction.

    For each push call `identify`, then `mark_changed` if it was accepted. Call `save` at the end.
    """

    def __init__(
        self,
        tx: Transaction,
        stream_id: int,
        pushes: Sequence[wire.Push],
        now: float,
        known: KnownSenders | None = None,
    ) -> None:
        self._tx = tx
        self._stream_id = stream_id
        self._now = now
        self._by_rank: defaultdict[int, list[RosterEntry]] = defaultdict(list)
        self._changed: dict[tuple[int, int], RosterEntry] = {}  # By attempt and number.
        self._next_number: dict[int, int] = {}  # By attempt.
        self._known = known or KnownSenders()
        for entry in _load(tx, stream_id, pushes):
            self._by_rank[entry.sender.rank].append(entry)

    def identify(self, push: wire.Push) -> tuple[RosterEntry, list[RosterEntry]]:
        """The push's sender, and its aliases: the other senders with its rank and start time.

        A process numbers its records in one sequence, so one that an alias delivered is a repeat.
        Raises `wire.PushError` if the sender is new and its attempt has no room for another.
        """
        started = push.started or 0.0
        process = [each for each in self._by_rank[push.rank] if each.sender.started == started]
        by_rollbacks = {
            entry.sender.rollbacks: entry
            for entry in process
            if entry.sender.world_size == push.world_size
            and push.attempt in (entry.sender.attempt, entry.sender.given_attempt)
        }
        found = by_rollbacks.get(push.rollbacks) or self._new_entry(push)
        while found.history.rolled_back:
            found = by_rollbacks[found.sender.rollbacks + 1]
        return found, [entry for entry in process if entry is not found]

    def split(self, entry: RosterEntry) -> RosterEntry | None:
        """A new sender for a process that has rolled back, unless its attempt is full."""
        old = entry.sender
        self.mark_changed(entry)
        if (number := self._free_number(old.attempt)) >= limits.MAX_PROCESSES:
            return None
        entry.history.rolled_back = True
        sender = Sender(old.attempt, number, old.rank, old.world_size, old.started)
        sender.given_attempt, sender.clock_offset = old.given_attempt, old.clock_offset
        sender.rollbacks, sender.heartbeats = old.rollbacks + 1, old.heartbeats
        successor = RosterEntry(sender, list(entry.seen), SenderHistory())
        self.mark_changed(successor)
        return successor

    def mark_changed(self, entry: RosterEntry) -> None:
        """Have `save` write this entry. A new sender joins only now: once it is accepted."""
        sender = entry.sender
        is_new = self._next_number.get(sender.attempt) == sender.number
        if is_new:
            self._next_number[sender.attempt] += 1
            self._by_rank[sender.rank].append(entry)
        self._changed[sender.attempt, sender.number] = entry
        if self._known.filed is not None:
            _file(self._known.filed, sender)

    def save(self) -> None:
        rows = [
            msgspec.structs.asdict(entry.sender)
            | {
                "stream": self._stream_id,
                "strayed": bool(entry.sender.strayed),
                "gaps": _encode(entry.sender.gaps) if entry.sender.gaps else None,
                "seen": _encode(entry.seen),
                "history": _encode(entry.history),
            }
            for entry in self._changed.values()
        ]
        self._tx.run_many(_SAVE, rows)

    def _new_entry(self, push: wire.Push) -> RosterEntry:
        sender = Sender(push.attempt, 0, push.rank, push.world_size, push.started or 0.0)
        same_rank = [entry.sender for entry in self._by_rank[push.rank]]
        sender.clock_offset = launches.clock_offset(push, self._now, same_rank)
        sender.rollbacks = push.rollbacks
        if launches.has_default_attempt(push):
            sender.given_attempt = push.attempt
            sender.attempt = launches.file_attempt(push, sender.began, self._filed_launches())
        sender.number = self._free_number(sender.attempt)
        if sender.number >= limits.MAX_PROCESSES:
            limit = f"{limits.MAX_PROCESSES:,} processes in an attempt"
            raise limits.exceeded("started", limit, "Keep `started` the same for a process's life.")
        return RosterEntry(sender, [], SenderHistory())

    def _free_number(self, attempt: int) -> int:
        if attempt not in self._next_number:
            highest = self._tx.value(_HIGHEST_NUMBER, stream=self._stream_id, attempt=attempt)
            self._next_number[attempt] = 0 if highest is None else highest + 1
        return self._next_number[attempt]

    def _filed_launches(self) -> Iterable[launches.FiledLaunches]:
        """The stored launches, with the senders that this transaction has yet to save."""
        if self._known.filed is None:
            rows = self._tx.rows(_FILED, stream=self._stream_id)
            self._known.filed = {row[:2]: launches.FiledLaunches(*row) for row in rows}
            for entry in self._changed.values():
                _file(self._known.filed, entry.sender)
        return self._known.filed.values()


def _file(filed: Filed, sender: Sender) -> None:
    """Widen the times of the sender's launches to take it in."""
    key, began = (sender.attempt, sender.given_attempt), sender.began
    _, _, first, last = known = filed.get(key) or (*key, None, -inf)
    if sender.has_records and (first is None or began < first):
        first = began
    if first != known[2] or began > last:
        filed[key] = launches.FiledLaunches(*key, first, max(last, began))


def _load(tx: Transaction, stream_id: int, pushes: Sequence[wire.Push]) -> Iterator[RosterEntry]:
    """The stored senders that may have sent these pushes, found by rank and start time."""
    all_ranks = list({push.rank for push in pushes})
    earliest_start = min(push.started or 0.0 for push in pushes)
    for offset in range(0, len(all_ranks), _RANKS_PER_QUERY):
        ranks = all_ranks[offset : offset + _RANKS_PER_QUERY]
        # Each length of `IN (...)` is a statement to compile and keep. Padding the list with
        # repeats, up to a power of two, lets a few statements serve every batch.
        size = 1 << (len(ranks) - 1).bit_length()
        ranks += ranks[: size - len(ranks)]
        parameters = dict(zip(_RANK_PARAMETERS, ranks, strict=False))
        rows = tx.rows(_select_ranks(size), stream=stream_id, since=earliest_start, **parameters)
        for row in rows:
            history = _decode_history(row[-1]) if row[-1] else SenderHistory()
            yield RosterEntry(streams.sender_from_row(row[:-2]), _decode_seen(row[-2]), history)


@cache
def _select_ranks(size: int) -> sa.Select[Any]:
    return sa.select(*streams.SENDER_COLUMNS, _senders.c.seen, _senders.c.history).where(
        matching(_senders, "stream"),
        _senders.c.rank.in_([bindparam(name) for name in _RANK_PARAMETERS[:size]]),
        _senders.c.started >= bindparam("since"),
    )

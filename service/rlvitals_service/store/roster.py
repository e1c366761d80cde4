"""Finding the sender of each push, and giving a number to each new one.

A commit may hold pushes from a thousand ranks, so their senders are read and saved together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals import wire
from rlvitals_service.intake import limits
from rlvitals_service.steps import Sender
from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Transaction, Upsert, matching

_RANKS_PER_QUERY = 256
_RANK_PARAMETERS = [f"rank{index}" for index in range(_RANKS_PER_QUERY)]

_senders = schema.senders
_HIGHEST_NUMBER = sa.select(sa.func.max(_senders.c.number)).where(
    matching(_senders, "stream", "attempt")
)
_SAVE = Upsert(_senders, fixed=("rank", "started"))
_encode_seen = msgspec.msgpack.Encoder().encode
_decode_seen = msgspec.msgpack.Decoder(list[int]).decode


class RosterEntry(msgspec.Struct, gc=False):
    """A sender, and the ranges of `seq` that it has delivered, as `steps.has_seq` reads them."""

    sender: Sender
    seen: list[int]


class Roster:
    """The senders of some pushes to one stream, for the length of one transaction.

    For each push call `identify`, then `mark_changed` if it was accepted. Call `save` at the end.
    """

    def __init__(self, tx: Transaction, stream_id: int, pushes: Sequence[wire.Push]) -> None:
        self._tx = tx
        self._stream_id = stream_id
        # A process is known by its rank and the time when it started.
        self._by_process: defaultdict[tuple[int, float], list[RosterEntry]] = defaultdict(list)
        self._changed: dict[tuple[int, int], RosterEntry] = {}  # By attempt and number.
        self._next_number: dict[int, int] = {}  # By attempt.
        for entry in _load(tx, stream_id, pushes):
            self._by_process[entry.sender.rank, entry.sender.started].append(entry)

    def identify(self, push: wire.Push) -> tuple[RosterEntry, list[RosterEntry]]:
        """The push's sender, and its aliases: the same process in other attempts or world sizes.

        A process numbers its records in one sequence, so one that an alias delivered is a repeat.
        Raises `wire.PushError` if the sender is new and its attempt has no room for another.
        """
        found, aliases = None, []
        for entry in self._by_process[push.rank, push.started or 0.0]:
            if entry.sender.attempt == push.attempt and entry.sender.world_size == push.world_size:
                found = entry
            else:
                aliases.append(entry)
        return found or self._new_entry(push), aliases

    def mark_changed(self, entry: RosterEntry) -> None:
        """Have `save` write this entry. A new sender joins only now: once it is accepted."""
        sender = entry.sender
        is_new = self._next_number.get(sender.attempt) == sender.number
        if is_new:
            self._next_number[sender.attempt] += 1
            self._by_process[sender.rank, sender.started].append(entry)
        self._changed[sender.attempt, sender.number] = entry

    def save(self) -> None:
        rows = [
            msgspec.structs.asdict(entry.sender)
            | {"stream": self._stream_id, "seen": _encode_seen(entry.seen)}
            | dict.fromkeys(("given_attempt", "clock_offset", "resume_step", "prior_step"))
            | dict.fromkeys(("superseded_from", "gaps", "history"))
            | {"rollbacks": 0, "active_at": 0.0, "strayed": False}
            for entry in self._changed.values()
        ]
        self._tx.run_many(_SAVE, rows)

    def _new_entry(self, push: wire.Push) -> RosterEntry:
        if push.attempt not in self._next_number:
            highest = self._tx.value(_HIGHEST_NUMBER, stream=self._stream_id, attempt=push.attempt)
            self._next_number[push.attempt] = 0 if highest is None else highest + 1
        number = self._next_number[push.attempt]
        if number >= limits.MAX_PROCESSES:
            limit = f"{limits.MAX_PROCESSES:,} processes in an attempt"
            raise limits.exceeded("started", limit, "Keep `started` the same for a process's life.")
        sender = Sender(push.attempt, number, push.rank, push.world_size, push.started or 0.0)
        return RosterEntry(sender, seen=[])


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
        for *columns, seen in rows:
            yield RosterEntry(Sender(*columns), _decode_seen(seen))


@cache
def _select_ranks(size: int) -> sa.Select[Any]:
    return sa.select(*streams.SENDER_COLUMNS, _senders.c.seen).where(
        matching(_senders, "stream"),
        _senders.c.rank.in_([bindparam(name) for name in _RANK_PARAMETERS[:size]]),
        _senders.c.started >= bindparam("since"),
    )

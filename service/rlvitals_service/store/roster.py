"""The processes behind one stream's pushes, which a commit reads together and saves together."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals import wire
from rlvitals_service.steps import Sender
from rlvitals_service.store import limits, schema, streams
from rlvitals_service.store.database import Transaction, Upsert, matching

_RANK_NAMES = [f"rank{place}" for place in range(256)]

_senders = schema.senders
_LAST_NUMBER = sa.select(sa.func.max(_senders.c.number)).where(
    matching(_senders, "stream", "attempt")
)
_SAVE = Upsert(_senders, fixed=("rank", "started"))
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[int]).decode


class Process(msgspec.Struct, gc=False):
    """A sender, and the ranges of `seq` that it has delivered."""

    sender: Sender
    seen: list[int]


class Roster:
    def __init__(self, tx: Transaction, stream: int, pushes: Sequence[wire.Push]) -> None:
        self._tx, self._stream = tx, stream
        self._known: defaultdict[tuple[int, float], list[Process]] = defaultdict(list)
        self._changed: dict[tuple[int, int], Process] = {}
        self._next_numbers: dict[int, int] = {}
        ranks = list({push.rank for push in pushes})
        since = min([push.started or 0.0 for push in pushes])
        for at in range(0, len(ranks), len(_RANK_NAMES)):
            some = ranks[at : at + len(_RANK_NAMES)]
            size = 1 << (len(some) - 1).bit_length()  # So that a few statements serve every batch.
            named = dict(zip(_RANK_NAMES, (some * 2)[:size], strict=False))
            for *fields, seen in tx.rows(_of_ranks(size), stream=stream, since=since, **named):
                sender = Sender(*fields)
                self._known[sender.rank, sender.started].append(Process(sender, _decode(seen)))

    def identify(self, push: wire.Push) -> tuple[Process, list[Process]]:
        """The push's sender, and what the same process was under other attempts or world sizes."""
        found, others = None, []
        for process in self._known[push.rank, push.started or 0.0]:
            sender = process.sender
            if sender.attempt == push.attempt and sender.world_size == push.world_size:
                found = process
            else:
                others.append(process)
        return found or self._newcomer(push), others

    def keep(self, process: Process) -> None:
        """Note a change. Until then a new sender leaves no trace, so its push may be refused."""
        sender = process.sender
        if self._next_numbers.get(sender.attempt) == sender.number:
            self._next_numbers[sender.attempt] += 1
            self._known[sender.rank, sender.started].append(process)
        self._changed[sender.attempt, sender.number] = process

    def save(self) -> None:
        rows = [
            dict(msgspec.structs.asdict(each.sender), stream=self._stream, seen=_encode(each.seen))
            for each in self._changed.values()
        ]
        self._tx.run_many(_SAVE, rows)

    def _newcomer(self, push: wire.Push) -> Process:
        if push.attempt not in self._next_numbers:
            last = self._tx.value(_LAST_NUMBER, stream=self._stream, attempt=push.attempt)
            self._next_numbers[push.attempt] = 0 if last is None else last + 1
        number = self._next_numbers[push.attempt]
        if number >= limits.MAX_PROCESSES:
            limit = f"{limits.MAX_PROCESSES:,} processes in an attempt"
            raise limits.exceeded("started", limit, "Keep `started` the same for a process's life.")
        sender = Sender(push.attempt, number, push.rank, push.world_size, push.started or 0.0)
        return Process(sender, [])


@cache
def _of_ranks(size: int) -> sa.Select[Any]:
    return sa.select(*streams.SENDER_COLUMNS, _senders.c.seen).where(
        matching(_senders, "stream"),
        _senders.c.rank.in_([bindparam(name) for name in _RANK_NAMES[:size]]),
        _senders.c.started >= bindparam("since"),
    )

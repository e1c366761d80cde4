"""The config and tags of each launch.

An attempt keeps only those of the lowest rank that sent any. Launches that share an attempt have a
row each, so a relaunch never overwrites what the earlier steps ran with.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby

import msgspec
import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals.configs import FlatConfig, Scalar
from rlvitals_service.steps import EVAL_ROLE, Sender
from rlvitals_service.store import schema
from rlvitals_service.store.database import Row, Transaction, Upsert, matching
from rlvitals_service.store.streams import Stream

_NO_SETTINGS = b"{}"

_configs, _streams, _senders = schema.configs, schema.streams, schema.senders
_began = _senders.c.started + _senders.c.clock_offset
_OF_ATTEMPT = matching(_configs, "stream", "attempt")
_LOWEST_RANK = sa.select(sa.func.min(_configs.c.rank)).where(_OF_ATTEMPT)
_DELETE_HIGHER_RANKS = sa.delete(_configs).where(_OF_ATTEMPT, _configs.c.rank > bindparam("lowest"))
_SAVE = Upsert(_configs)
_ALL = (
    sa.select(
        _streams.c.run,
        _streams.c.role,
        _configs.c.attempt,
        _configs.c.sender,
        _began,
        _senders.c.active_at,
        _senders.c.resume_step,
        _senders.c.high_step,
        _configs.c.tags,
        _configs.c.config,
    )
    .join_from(_configs, _streams, _streams.c.id == _configs.c.stream)
    .join(
        _senders,
        sa.and_(
            _senders.c.stream == _configs.c.stream,
            _senders.c.attempt == _configs.c.attempt,
            _senders.c.number == _configs.c.sender,
        ),
    )
)
_OF_RUN = _ALL.where(matching(_streams, "run"))

_decode_tags = msgspec.json.Decoder(list[str]).decode
_decode_config = msgspec.json.Decoder(dict[str, Scalar]).decode


class RecordedConfig(msgspec.Struct):
    """The config and tags that one launch of a role sent.

    Attributes:
        sender: The `number` of the process that sent them.
        began: When that process began, by the sidecar's clock.
        active_at: When it measured its latest record.
        first_step: The first step that it ended, if any.
        has_records: Whether it has logged anything.
        encoded: The config as a JSON object, which a reply can hold as it is.
    """

    role: str
    attempt: int
    sender: int
    began: float
    active_at: float
    first_step: int | None
    has_records: bool
    tags: list[str]
    encoded: bytes

    @property
    def config(self) -> dict[str, Scalar]:
        """From dotted keys to scalars. Each use decodes it again."""
        return _decode_config(self.encoded)


def save(tx: Transaction, stream_id: int, sender: Sender, flat: FlatConfig) -> None:
    """Keep what a sender sent, in place of what it sent before."""
    where = {"stream": stream_id, "attempt": sender.attempt}
    lowest = tx.value(_LOWEST_RANK, **where)
    if lowest is not None and lowest < sender.rank:
        return
    tx.run(_DELETE_HIGHER_RANKS, lowest=sender.rank, **where)
    tags, config = msgspec.json.encode(flat.tags), msgspec.json.encode(flat.config)
    tx.run(_SAVE, sender=sender.number, rank=sender.rank, tags=tags, config=config, **where)


def history(tx: Transaction, run: str) -> list[RecordedConfig]:
    """Every launch's, with the main role first, and within a role the oldest first."""
    return _in_order(tx.rows(_OF_RUN, run=run))


def latest(tx: Transaction, run: str) -> RecordedConfig | None:
    """A run's config: its main role's latest. It has the latest tags of every role."""
    return _latest(history(tx, run))


def latest_of_all(tx: Transaction) -> dict[str, RecordedConfig]:
    """`latest` for each run that has any, in one query. It decodes no config."""
    by_run = groupby(sorted(tx.rows(_ALL), key=lambda row: row[0]), lambda row: row[0])
    return {run: found for run, rows in by_run if (found := _latest(_in_order(rows)))}


def of_senders(
    tx: Transaction, stream: Stream, senders: Iterable[Sender]
) -> list[dict[str, Scalar]]:
    """Every config that these senders may have trained with. None at all, if one's is unknown.

    A role without a config of its own has that of the role that launched it, as its driver. An
    evaluation has none, because it samples with other settings than the run's.
    """
    recorded = [each for each in history(tx, stream.run) if each.encoded != _NO_SETTINGS]
    own = [each for each in recorded if each.role == stream.role]
    others = [each for each in recorded if each.role not in (stream.role, EVAL_ROLE)]
    found: set[bytes] = set()
    for sender in senders:
        possible = [each for each in own if each.attempt == sender.attempt] or [
            each
            for each in others
            if each.attempt == sender.attempt or each.began <= sender.began <= each.active_at
        ]
        if not possible or stream.role == EVAL_ROLE:
            return []
        found.update(each.encoded for each in possible)
    return [_decode_config(each) for each in found]


def _from_row(row: Row) -> RecordedConfig:
    fields: Row = (*row[1:-3], row[-3] >= 0, _decode_tags(row[-2]), bytes(row[-1]))
    return RecordedConfig(*fields)


def _in_order(rows: Iterable[Row]) -> list[RecordedConfig]:
    found = list(map(_from_row, rows))
    return sorted(
        found,
        key=lambda c: (c.role != "trainer", c.role == EVAL_ROLE, c.role, c.attempt, c.began),
    )


def _latest(in_order: Sequence[RecordedConfig]) -> RecordedConfig | None:
    if len(in_order) < 2:
        return in_order[0] if in_order else None
    # A process that has logged nothing may be a bystander, so it gives way to one that has.
    by_role = [
        max(reversed(list(launches)), key=lambda each: each.has_records)
        for _, launches in groupby(in_order, lambda each: each.role)
    ]
    main = next((each for each in by_role if each.encoded != _NO_SETTINGS), by_role[0])
    tags = list(dict.fromkeys(tag for each in by_role for tag in each.tags))
    return msgspec.structs.replace(main, tags=tags)

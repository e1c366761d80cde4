"""A run as a file: pooled values as CSV, or everything that was sent as pushes."""

import csv
import io
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from rlvitals import catalog, wire
from rlvitals.readings import Readings
from rlvitals.summary import Summary, merge_named
from rlvitals_service import json_pieces
from rlvitals_service.intake import codec
from rlvitals_service.spill import SpillBuffers
from rlvitals_service.steps import Sender, State, StepRange
from rlvitals_service.store import configs, records, series, streams
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.store.series import Window

FIELDS = ("count", "sum", "mean", "variance", "min", "max", "nonfinite", "mean_of_means")
CSV_HEADER = ("run", "role", "step", "state", "metric", *FIELDS)

Page = Iterable[bytes]
"""Part of a file, in pieces. Each page is read in its own short transaction."""

_RECORDS_PER_PAGE, _STORED_BYTES_PER_PAGE = 500, 2**20
_LARGE_RECORD_BYTES = 2**16
_MAX_GAPS = 100  # Every line of a sender repeats them.
_CSV_ROWS_PER_PAGE = 5000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_FIRST_ADDED_SEQ = 2**52  # Far above any `seq` that a sender counts up to.


def csv_header() -> bytes:
    return _csv([CSV_HEADER])


def csv_rows(database: Database, stream: streams.Stream, window: Window) -> Iterator[Page]:
    """A row for each step and metric."""
    while True:
        rows: list[tuple[object, ...]] = []
        with database.read() as tx:
            for step, parts in series.scan(tx, window, bytes):
                stats = catalog.with_derived(_pooled([data for _, data in parts]))
                where = (_escape_formula(stream.run), _escape_formula(stream.role), step.step)
                for name, summary in sorted(stats.items()):
                    values = [getattr(summary, field) for field in FIELDS]
                    rows.append(
                        (*where, State(step.state).name.lower(), _escape_formula(name), *values)
                    )
                if len(rows) >= _CSV_ROWS_PER_PAGE:
                    break
            else:
                break
        yield [_csv(rows)]
        window = replace(window, first=step.step + 1)
    yield [_csv(rows)]


def _pooled(parts: Sequence[bytes]) -> dict[str, Summary]:
    """An open step has a part for each rank, so only a few are decoded at a time."""
    stats: dict[str, Summary] = {}
    size = records.POOLED_AT_ONCE
    for at in range(0, len(parts), size):
        stats = merge_named([stats, *map(codec.decode_unsliced, parts[at : at + size])])
    return stats


def pushes(database: Database, stream: streams.Stream, window: Window) -> Iterator[Page]:
    """Every record, superseded ones too, as lines that give the same series when pushed again.

    A record that came without `seq` gets one, so that pushing the file twice is harmless.
    """
    # An added `seq` is the record's id plus an offset that is fixed for the stream. Without the
    # offset, it could repeat one that another sidecar's export added, and be dropped as a retry.
    first_seq = _FIRST_ADDED_SEQ + random.Random(stream.created_at).getrandbits(51)
    senders: dict[tuple[int, int], Sender] = {}
    while True:
        lines, wanted = SpillBuffers[int](), []
        last_step, are_senders_fresh = None, False
        with database.read() as tx:
            for record in _next_records(tx, window):
                last_step, key = record.step, (record.attempt, record.sender)
                if not are_senders_fresh and (record.merged or key not in senders):
                    senders, are_senders_fresh = _senders(tx, stream), True
                if window.attempt in (None, record.attempt):
                    for piece in _record_line(stream, senders[key], record, first_seq):
                        lines.append(record.step, piece)
                    wanted.append(msgspec.structs.replace(record, data=b""))
        if last_step is None:
            break
        window = replace(window, first=last_step + 1)
        for sender, stand_in in _stand_in_records(wanted, senders):
            lines.append(stand_in.step, _push_line(stream, sender, [stand_in]))
        yield lines.pieces(sorted(lines))
    wanted_senders = [s for s in senders.values() if window.attempt in (None, s.attempt)]
    with database.read() as tx:
        recorded = [each for each in configs.history(tx, stream.run) if each.role == stream.role]
        senders = _senders(tx, stream) if recorded else senders
    for each in recorded:
        if window.attempt in (None, each.attempt) and (each.attempt, each.sender) in senders:
            push = _sender_push(stream, senders[each.attempt, each.sender], [])
            push.config, push.tags = each.config or None, each.tags or None
            yield [msgspec.json.encode(push) + b"\n"]
    ended = [sender for sender in wanted_senders if sender.closed or sender.error]
    yield [b"".join(_push_line(stream, sender, []) for sender in ended)]


def _next_records(tx: Transaction, window: Window) -> Iterator[records.StoredRecord]:
    """Those of the window's first steps, until they fill a page."""
    found = records.of_next_steps(tx, window.stream, window.first, window.last, _RECORDS_PER_PAGE)
    size, step = 0, None
    for record in found:
        if size > _STORED_BYTES_PER_PAGE and record.step != step:
            return
        size, step = size + len(record.data), record.step
        yield record


def _senders(tx: Transaction, stream: streams.Stream) -> dict[tuple[int, int], Sender]:
    attempts = (streams.get(tx, stream.id) or stream).contents.resumes
    found = [sender for attempt in attempts for sender in streams.senders(tx, stream.id, attempt)]
    return {(sender.attempt, sender.number): sender for sender in found}


def _record_line(
    stream: streams.Stream, sender: Sender, record: records.StoredRecord, first_seq: int
) -> Iterator[bytes]:
    if len(record.data) < _LARGE_RECORD_BYTES:
        yield _push_line(stream, sender, [_to_wire(record, record.readings(), first_seq)])
        return
    # Decoded whole, its slices would take tens of times their stored size.
    outline = _to_wire(record, codec.decode_detail(record.data), first_seq)
    outline.stats = json_pieces.HOLE
    metrics = (
        wire.to_record(record.step, Readings({name: summary})).stats
        for name, summary in codec.decode_each(record.data)
    )
    push = _sender_push(stream, sender, [outline])
    yield from json_pieces.filled(push, json_pieces.contents(metrics), b"{}")
    yield b"\n"


def _to_wire(record: records.StoredRecord, readings: Readings, first_seq: int) -> wire.Record:
    return wire.to_record(
        record.step,
        readings,
        seq=first_seq + record.id if record.seq is None else record.seq,
        last=bool(record.last),
        time=record.time,
        merged=bool(record.merged),
    )


def _stand_in_records(
    page: list[records.StoredRecord], senders: dict[tuple[int, int], Sender]
) -> Iterator[tuple[Sender, wire.Record]]:
    """Empty records that stand in for those that compaction merged into another sender's.

    They say how far each of those senders got, and where it began. So one at each end of a
    sender's steps in the page is enough. Sets of senders are bit masks.
    """
    written: set[tuple[int, int]] = set()
    for in_order in (page, page[::-1]):
        covered: defaultdict[int, int] = defaultdict(int)
        for record in in_order:
            own = 1 << record.sender
            absorbed = records.decode_bits(record.merged) & ~own & ~covered[record.attempt]
            covered[record.attempt] |= absorbed | own if record.last else 0
            for number in range(absorbed.bit_length()):
                if absorbed >> number & 1 and (record.id, number) not in written:
                    written.add((record.id, number))
                    sender = senders[record.attempt, number]
                    ended = sender.last_step is not None and sender.last_step >= record.step
                    last = ended and bool(record.last) and (sender.resume_step or 0) <= record.step
                    yield sender, wire.Record(record.step, last=last, time=record.time)


def _push_line(stream: streams.Stream, sender: Sender, sent: list[wire.Record]) -> bytes:
    return msgspec.json.encode(_sender_push(stream, sender, sent)) + b"\n"


def _sender_push(stream: streams.Stream, sender: Sender, sent: list[wire.Record]) -> wire.Push:
    return wire.Push(
        stream.run,
        sent,
        stream.role,
        sender.rank,
        sender.world_size,
        sender.attempt,
        sender.started,
        closed=not sent and bool(sender.closed),
        unpooled=sorted(stream.contents.unpooled) if sent else [],
        error=None if sent else sender.error,
        default_attempt=None if sender.given_attempt is None else False,  # It is filed already.
        rollbacks=sender.rollbacks,
        clock_offset=sender.clock_offset or None,
        gaps=_widest(sender.gaps or []),
    )


def _widest(gaps: list[StepRange]) -> list[StepRange]:
    """At most `_MAX_GAPS`. The last then covers all the others, so no partial step turns whole."""
    kept, rest = gaps[: _MAX_GAPS - 1], gaps[_MAX_GAPS - 1 :]
    return [*kept, (rest[0][0], max(last for _, last in rest))] if rest else kept


def _escape_formula(value: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value


def _csv(rows: list[tuple[object, ...]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()

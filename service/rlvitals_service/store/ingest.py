"""Storing pushes: recognising repeats, following each sender, and handing steps on to close."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

from rlvitals import wire
from rlvitals.readings import Readings
from rlvitals_service.errors import RequestError
from rlvitals_service.steps import add_seq, has_seq
from rlvitals_service.store import codec, limits, streams
from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.records import Record, to_bits
from rlvitals_service.store.roster import Roster

Outcome = wire.Reply | RequestError


class Prepared:
    """A push that has been checked and encoded, which needs no turn at the database."""

    def __init__(self, push: wire.Push) -> None:
        if push.rank >= push.world_size:
            raise wire.PushError(
                "rank",
                f"{push.rank} is not below `world_size` ({push.world_size}). "
                "Number ranks from 0, and send the number of ranks as `world_size`.",
            )
        if sum([len(r.stats) * (1 + len(r.slice)) for r in push.records]) > limits.MAX_VALUES:
            limit = f"{limits.MAX_VALUES:,} values in a push, counted again for each slice label"
            raise limits.exceeded("records", limit, "Send fewer records in each push.")
        self.push = push
        self.readings = [_read(push, index) for index in range(len(push.records))]
        self.data = [codec.encode(readings) for readings in self.readings]
        self.size = sum(map(len, self.data)) + 256 * (len(self.data) + 1)
        self.metrics: set[str] = set()
        self.sliced: set[str] = set()
        values: defaultdict[tuple[int, str], set[str]] = defaultdict(set)
        for record, readings in zip(push.records, self.readings, strict=True):
            self.metrics.update(readings.stats)
            for name, by in [(name, s.by) for name, s in readings.stats.items() if s.by]:
                self.sliced.add(name)
                for label, parts in by.items():
                    values[record.step - record.step % limits.SLICE_WINDOW, label].update(parts)
        self.labels = {label for _, label in values}
        self.slices: dict[int, set[int]] = {}
        """Hashes of the labels and their values, by the first step of each window."""
        for (window, label), texts in values.items():
            hashes = [zlib.crc32(f"{label}={text}".encode()) for text in texts]
            self.slices.setdefault(window, set()).update(hashes)


def _read(push: wire.Push, index: int) -> Readings:
    record = push.records[index]
    if record.seq is not None and push.started is None:
        raise wire.PushError(
            "started",
            "`seq` requires `started`. Send the Unix time when this process began reporting.",
        )
    try:
        readings = wire.to_readings(record, push.rank)
    except wire.PushError as error:
        raise wire.PushError(f"records[{index}].{error.field}", error.problem) from None
    record.stats = {}  # The readings hold them now, and this is half of a waiting push's memory.
    return readings


def ingest(tx: Transaction, batch: Sequence[Prepared], now: float) -> list[Outcome]:
    """Store pushes, each whole or not at all, and close the steps that they finish."""
    by_stream: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for index, prepared in enumerate(batch):
        by_stream[prepared.push.run, prepared.push.role].append(index)
    outcomes: dict[int, Outcome] = {}
    for (run, role), indices in by_stream.items():
        if (stream := _open(tx, run, role, now)) is None:
            limit, cure = (
                f"{limits.MAX_ROLES} roles in a run",
                "Tell senders apart by rank or slice.",
            )
            outcomes |= {index: limits.exceeded("role", limit, cure) for index in indices}
            continue
        update = StepUpdate(tx, stream, now)
        roster = Roster(tx, stream.id, [batch[index].push for index in indices])
        accepted: dict[int, list[Record]] = {}
        for index in indices:
            try:
                accepted[index] = _accept(tx, roster, update, batch[index])
            except RequestError as refusal:
                outcomes[index] = refusal
        if accepted:
            stream.heard_at = now
            roster.save()
            update.apply()
        for index, records in accepted.items():
            duplicates = len(batch[index].data) - len(records)
            superseded = sum(map(update.is_superseded, records))
            if batch[index].push.closed:
                superseded += update.never_counted(batch[index].push.attempt)
            outcomes[index] = wire.Reply(len(records), duplicates, superseded)
    return [outcomes[index] for index in range(len(batch))]


def _admit(contents: streams.Contents, prepared: Prepared) -> None:
    limits.check("stats", "metric names", contents.metrics, prepared.metrics, limits.MAX_METRICS)
    if prepared.slices:
        _admit_slices(contents, prepared)
    contents.metrics |= prepared.metrics


def _admit_slices(contents: streams.Contents, prepared: Prepared) -> None:
    limits.check("slice", "slice labels", contents.labels, prepared.labels, limits.MAX_LABELS)
    in_window = f"slices in {limits.SLICE_WINDOW:,} steps"
    sliced = contents.sliced | prepared.sliced
    for window, new in sorted(prepared.slices.items()):
        known = contents.slices if window == contents.slices_from else set()
        limits.check("slice", in_window, known, new, limits.MAX_SLICES)
        slices = known if new <= known else known | new
        if len(sliced) * len(slices) > limits.MAX_SLICED_VALUES:
            limit = f"{limits.MAX_SLICED_VALUES:,} for sliced metrics times {in_window}"
            raise limits.exceeded("slice", limit, "Slice fewer metrics, or by fewer values.")
    contents.sliced, contents.slices, contents.slices_from = sliced, slices, window
    contents.labels |= prepared.labels


def _open(tx: Transaction, run: str, role: str, now: float) -> streams.Stream | None:
    """The stream, which is new if need be. None if the run has no room for another role."""
    if found := streams.find(tx, run, role):
        return found
    full = len(streams.of_run(tx, run)) >= limits.MAX_ROLES
    return None if full else streams.Stream(tx.new_id(), run, role, now, now)


def _accept(
    tx: Transaction, roster: Roster, update: StepUpdate, prepared: Prepared
) -> list[Record]:
    """Update the push's sender, and give `update` the records that are not repeats."""
    push, stream, now = prepared.push, update.stream, update.now
    process, others = roster.identify(push)
    sender, seen = process.sender, process.seen
    _admit(stream.contents, prepared)  # Nothing is changed before this, and nothing refused after.
    finished_before = sender.finished
    records = []
    for record, readings, data in zip(push.records, prepared.readings, prepared.data, strict=True):
        if (seq := record.seq) is not None:
            if has_seq(seen, seq) or (others and any(has_seq(each.seen, seq) for each in others)):
                continue
            add_seq(seen, seq)
        sender.high_step = max(sender.high_step, record.step)
        if record.last:
            sender.last_step = max(sender.last_step or 0, record.step)
        time = now if record.time is None else record.time
        where = (stream.id, record.step, push.attempt, sender.number)
        merged = to_bits(1 << sender.number) if record.merged else None
        records.append(Record(tx.new_id(), *where, seq, record.last, time, data, merged, readings))

    stream.contents.unpooled |= prepared.metrics.intersection(push.unpooled)
    stream.contents.imported = push.imported
    sender.heard_at = now
    sender.heartbeats = bool(sender.heartbeats) or not (push.records or push.closed)
    # Without `started`, records after the closing push can only be from a new process.
    relaunched = push.started is None and bool(records)
    sender.closed = push.closed or (bool(sender.closed) and not relaunched)
    roster.keep(process)
    update.add(push.attempt, records, finished_before, sender.finished)
    return records

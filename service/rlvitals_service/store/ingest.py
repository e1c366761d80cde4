"""Storing pushes: dropping repeated records, noting each sender's progress, and closing steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rlvitals import wire
from rlvitals_service.intake import limits
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.steps import add_seq, has_seq
from rlvitals_service.store import admission, streams
from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.records import StoredRecord, encode_bits
from rlvitals_service.store.roster import Roster

Outcome = wire.Reply | wire.PushError
"""The reply to a push that was stored, or the limit that it would have passed."""


def ingest(tx: Transaction, batch: Sequence[CheckedPush], now: float) -> list[Outcome]:
    """Store pushes, each whole or not at all, and close the steps that they finish."""
    by_stream: defaultdict[tuple[str, str], dict[int, CheckedPush]] = defaultdict(dict)
    for index, checked in enumerate(batch):
        by_stream[checked.push.run, checked.push.role][index] = checked
    outcomes: dict[int, Outcome] = {}
    for (run, role), pushes in by_stream.items():
        try:
            stream = _find_or_create_stream(tx, run, role, now)
        except wire.PushError as refusal:
            outcomes |= dict.fromkeys(pushes, refusal)
        else:
            outcomes |= _ingest_stream(tx, stream, pushes, now)
    database = f"{tx.counter('database'):x}"
    for outcome in outcomes.values():
        if isinstance(outcome, wire.Reply):
            outcome.database = database
    return [outcomes[index] for index in range(len(batch))]


def _find_or_create_stream(tx: Transaction, run: str, role: str, now: float) -> streams.Stream:
    """A new stream is not saved here, so it leaves no trace if all its pushes are refused."""
    if found := streams.find(tx, run, role):
        return found
    if len(streams.of_run(tx, run)) >= limits.MAX_ROLES:
        limit = f"{limits.MAX_ROLES} roles in a run"
        raise limits.exceeded("role", limit, "Tell senders apart by rank or slice.")
    return streams.Stream(tx.new_id(), run, role, created_at=now, heard_at=now)


def _ingest_stream(
    tx: Transaction, stream: streams.Stream, pushes: Mapping[int, CheckedPush], now: float
) -> dict[int, Outcome]:
    """Store one stream's pushes. They and their outcomes are keyed by position in the batch."""
    update = StepUpdate(tx, stream, now)
    roster = Roster(tx, stream.id, [checked.push for checked in pushes.values()])
    outcomes: dict[int, Outcome] = {}
    accepted: dict[int, list[StoredRecord]] = {}
    for index, checked in pushes.items():
        try:
            accepted[index] = _accept(tx, roster, update, checked)
        except wire.PushError as refusal:
            outcomes[index] = refusal
    if accepted:
        stream.heard_at = now
        roster.save()  # First, because closing reads the senders' progress from the database.
        update.apply()
    for index, records in accepted.items():
        push = pushes[index].push
        superseded = sum(map(update.is_superseded, records))
        if push.closed:
            superseded += update.count_steps_never_taken_over(push.attempt)
        outcomes[index] = wire.Reply(len(records), len(push.records) - len(records), superseded)
    return outcomes


def _accept(
    tx: Transaction, roster: Roster, update: StepUpdate, checked: CheckedPush
) -> list[StoredRecord]:
    """Update the push's sender, give `update` the records that are not repeats, and return them."""
    push, stream, now = checked.push, update.stream, update.now
    # Only these two calls can refuse the push, and nothing has changed when one does.
    entry, aliases = roster.identify(push)
    admission.admit(stream.contents, checked)

    sender = entry.sender
    finished_before = sender.finished_through
    records = []
    for record, readings, data in zip(push.records, checked.readings, checked.encoded, strict=True):
        if (seq := record.seq) is not None:
            if has_seq(entry.seen, seq) or any(has_seq(alias.seen, seq) for alias in aliases):
                continue
            add_seq(entry.seen, seq)
        sender.high_step = max(sender.high_step, record.step)
        if record.last:
            sender.last_step = max(sender.last_step or 0, record.step)
        records.append(
            StoredRecord(
                id=tx.new_id(),
                stream=stream.id,
                step=record.step,
                attempt=push.attempt,
                sender=sender.number,
                seq=seq,
                last=record.last,
                time=now if record.time is None else record.time,
                data=data,
                merged=encode_bits(1 << sender.number) if record.merged else None,
                decoded=readings,
            )
        )

    stream.contents.unpooled |= checked.metrics.intersection(push.unpooled)
    stream.contents.imported = push.imported
    sender.heard_at = now
    is_heartbeat = not (push.records or push.closed or push.error)
    sender.heartbeats = bool(sender.heartbeats) or is_heartbeat
    # Without `started`, records after the closing push can only be from a new process.
    relaunched = push.started is None and bool(records)
    sender.closed = push.closed or (bool(sender.closed) and not relaunched)
    sender.error = push.error or (None if relaunched else sender.error)
    sender.closed = sender.closed and sender.error is None
    roster.mark_changed(entry)
    update.add(push.attempt, records, finished_before, sender.finished_through)
    return records

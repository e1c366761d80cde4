"""Storing pushes: dropping repeated records, noting each sender's progress, and closing steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from rlvitals import wire
from rlvitals_service.intake import limits
from rlvitals_service.intake.check import CheckedPush
from rlvitals_service.numbering import Numbering, add_seq, has_seq
from rlvitals_service.steps import EVAL_ROLE, Sender
from rlvitals_service.store import checkpoints, configs, deleting, log, rollbacks, streams
from rlvitals_service.store.admission import Admission
from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.records import StoredRecord, encode_bits
from rlvitals_service.store.roster import Roster, RosterEntry

Outcome = wire.Reply | wire.PushError
"""The reply to a push that was stored, or the limit that it would have passed."""
AlertsOfSender = Callable[[Sender], list[wire.FiringAlert]]
AlertSource = Callable[[Transaction, streams.Stream, float], AlertsOfSender]
"""Finds the alerts for the replies to one stream's pushes. The store itself knows no alerts."""


def ingest(
    tx: Transaction, batch: Sequence[CheckedPush], now: float, alerts: AlertSource | None = None
) -> list[Outcome]:
    """Store pushes, each whole or not at all, and close the steps that they finish."""
    by_stream: defaultdict[tuple[str, str], dict[int, CheckedPush]] = defaultdict(dict)
    for index, checked in enumerate(batch):
        by_stream[checked.push.run, checked.push.role][index] = checked
    outcomes: dict[int, Outcome] = {}
    for (run, role), pushes in by_stream.items():
        if deleting.stays_deleted(tx, run, role, pushes.values()):
            outcomes |= {index: wire.Reply(0, 0) for index in pushes}
            continue
        try:
            stream = _find_or_create_stream(tx, run, role, now)
        except wire.PushError as refusal:
            outcomes |= dict.fromkeys(pushes, refusal)
        else:
            outcomes |= _ingest_stream(tx, stream, pushes, now, alerts)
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
    tx: Transaction,
    stream: streams.Stream,
    pushes: Mapping[int, CheckedPush],
    now: float,
    alerts: AlertSource | None,
) -> dict[int, Outcome]:
    """Store one stream's pushes. They and their outcomes are keyed by position in the batch."""
    update = StepUpdate(tx, stream, now)
    sent = [checked.push for checked in pushes.values()]
    roster = Roster(tx, stream.id, sent, now, update.known_senders)
    admission = Admission(tx, stream)
    outcomes: dict[int, Outcome] = {}
    accepted: dict[int, tuple[Sender, list[StoredRecord], list[str]]] = {}
    for index, checked in pushes.items():
        try:
            entry, aliases = roster.identify(checked.push)
        except wire.PushError as refusal:
            outcomes[index] = refusal
        else:
            checked, warnings = admission.admit(checked)
            accepted[index] = (*_accept(tx, roster, update, checked, entry, aliases), warnings)
    if accepted:
        stream.heard_at = now
        admission.save()
        roster.save()  # First, because closing reads the senders' progress from the database.
        update.apply()
    alerts_of = alerts(tx, stream, now) if alerts else None
    for index, (sender, records, warnings) in accepted.items():
        push = pushes[index].push
        # Those from before a rollback in this very push were replaced by the sender's own wish.
        current = [record for record in records if record.sender == sender.number]
        superseded = sum(map(update.is_superseded, current))
        if push.closed:
            superseded += update.count_steps_never_taken_over(sender.attempt)
        reply = wire.Reply(len(records), len(push.records) - len(records), superseded)
        reply.warnings = warnings + pushes[index].config_warnings + update.warnings_for(sender)
        if alerts_of and push.want_alerts:
            reply.alerts = alerts_of(sender)
        outcomes[index] = reply
    return outcomes


def _accept(
    tx: Transaction,
    roster: Roster,
    update: StepUpdate,
    checked: CheckedPush,
    entry: RosterEntry,
    aliases: Sequence[RosterEntry],
) -> tuple[Sender, list[StoredRecord]]:
    """Update the push's sender, and give `update` the records that are not repeats. Return both."""
    push, stream, now = checked.push, update.stream, update.now
    update.watch(entry.sender)
    if push.gapless and entry.history.numbering is None and not aliases:
        entry.history.numbering = Numbering()
    is_evaluation = stream.role == EVAL_ROLE
    # A reporter that numbers without gaps sees its own rollbacks, and a file has had them seen.
    may_roll_back = not (push.gapless or push.imported or is_evaluation)
    records = []
    for record, readings, data in zip(push.records, checked.readings, checked.encoded, strict=True):
        in_order = True
        if (seq := record.seq) is not None:
            if not _take_seq(seq, entry, aliases):
                continue
            in_order = seq == entry.seen[-1] - 1
        stored = StoredRecord(
            id=tx.new_id(),
            stream=stream.id,
            step=record.step,
            attempt=entry.sender.attempt,
            sender=entry.sender.number,
            seq=seq,
            last=record.last,
            time=now if record.time is None else record.time,
            data=data,
            merged=encode_bits(1 << entry.sender.number) if record.merged else None,
            decoded=readings,
        )
        records.append(stored)
        update.add(stored)
        if record.last and may_roll_back and in_order:
            entry = rollbacks.follow(roster, update, entry, stored)
        _note_record(entry, record, now, in_order, is_evaluation)
    if saved := [c for c in push.checkpoints if c.seq is None or _take_seq(c.seq, entry, aliases)]:
        checkpoints.add(tx, stream, entry.sender, saved, now)
    if checked.config:
        configs.save(tx, stream.id, entry.sender, checked.config)

    unpooled = {*push.unpooled, *(name for record in push.records for name in record.unpooled)}
    stream.contents.unpooled |= checked.metrics.intersection(unpooled)
    if push.imported and not stream.contents.imported:
        stream.contents.import_began = log.head(tx)
    elif stream.contents.imported and not push.imported:
        stream.contents.import_ended = log.head(tx)
    stream.contents.imported = push.imported
    _note_push(entry, push, now, has_new_records=bool(records))
    roster.mark_changed(entry)
    return entry.sender, records


def _take_seq(seq: int, entry: RosterEntry, aliases: Sequence[RosterEntry]) -> bool:
    """Note that the sender has delivered this number. False if it had already."""
    if has_seq(entry.seen, seq) or any(has_seq(alias.seen, seq) for alias in aliases):
        return False
    add_seq(entry.seen, seq)
    return True


def _note_record(
    entry: RosterEntry, record: wire.Record, now: float, in_order: bool, is_evaluation: bool
) -> None:
    sender, step = entry.sender, record.step
    if (numbering := entry.history.numbering) is not None and record.seq is not None:
        # An old step that is amended says nothing of where the sender has got to.
        amends = in_order and step < sender.finished_through and sender.prior_step is not None
        numbering.add(record.seq, step, record.last and not amends)
    # The first release did not store where a sender resumed, and its later records can't say.
    resume_is_unknown = sender.last_step is not None and sender.resume_step is None
    sender.advance(step, record.last, in_order and not is_evaluation)
    measured_at = now if record.time is None else min(now, record.time + sender.clock_offset)
    sender.active_at = max(sender.active_at, measured_at)
    if record.last and not (is_evaluation or resume_is_unknown):
        sender.resume_step = step if sender.resume_step is None else min(sender.resume_step, step)
        sender.resumed_at = min(sender.resumed_at or measured_at, measured_at)


def _note_push(entry: RosterEntry, push: wire.Push, now: float, has_new_records: bool) -> None:
    sender = entry.sender
    sender.heard_at = now
    # A spool that another process delivers can end in a push without records, but has no clock.
    is_live = push.sent_at is not None or push.next_seq is None
    has_news = push.records or push.checkpoints or push.config or push.tags
    is_heartbeat = is_live and not (has_news or push.closed or push.error)
    sender.heartbeats = bool(sender.heartbeats) or is_heartbeat
    is_followed_log = push.started == 0 and not push.imported
    if (push.started is None or is_followed_log) and has_new_records:
        # Without a known start, records after the ending can only be from a new process.
        sender.closed, sender.error = False, None
    sender.error = push.error or sender.error
    sender.closed = (push.closed or bool(sender.closed)) and sender.error is None
    if (numbering := entry.history.numbering) is not None:
        numbering.next_seq = max(numbering.next_seq, push.next_seq or 0)
        numbering.forget_inner_marks(entry.seen)
        sender.gaps = numbering.gaps(entry.seen) or None
    elif push.gaps:
        sender.gaps = push.gaps

"""Noticing that a process has rolled back, when it goes on sending as the same sender.

A rollback is two old steps in a row that are ended again, with metrics that they already had. The
process then gets a new sender, so that the rules for a relaunch do the rest.
"""

from collections.abc import Iterable

from rlvitals_service.store.closing import StepUpdate
from rlvitals_service.store.records import StoredRecord, decode_bits, pooled
from rlvitals_service.store.roster import Roster, RosterEntry


def follow(
    roster: Roster, update: StepUpdate, entry: RosterEntry, end: StoredRecord
) -> RosterEntry:
    """Take a record that ends a step, before its sender advances. Return the sender it is from."""
    history, last_step = entry.history, entry.sender.last_step
    redone, history.redone = history.redone, None
    previous_end, history.last_end = history.last_end, end.id
    if last_step is None or end.step > last_step or not _repeats(update, end, previous_end):
        return entry
    if redone is None or redone[0] >= end.step:
        history.redone = (end.step, previous_end)
        return entry
    if (successor := roster.split(entry)) is None:
        return entry
    first_step, after_id = redone
    sender = successor.sender
    update.watch(sender)
    update.reassign(entry.sender, sender, (first_step, end.step), after_id)
    sender.advance(first_step, last=True, in_order=True)
    sender.resumed_at = entry.sender.active_at
    sender.resume_step, successor.history.last_end = first_step, end.id
    return successor


def _repeats(update: StepUpdate, end: StoredRecord, previous_end: int) -> bool:
    """Whether the sender had ended this step, and has now sent one of its metrics again."""
    own = [
        record
        for record in update.records_of(end.step, end.attempt)
        if record.sender == end.sender or decode_bits(record.merged) >> end.sender & 1
    ]
    before = [record for record in own if record.id <= previous_end]
    since = [record for record in own if record.id > previous_end]
    if not any(record.last for record in before):
        return False
    had = _slices(before)
    # A second pass that brings other slices, such as another environment's, repeats nothing.
    return any(
        name in had and all(had[name].get(label, values) & values for label, values in new.items())
        for name, new in _slices(since).items()
    )


def _slices(records: Iterable[StoredRecord]) -> dict[str, dict[str, set[str]]]:
    """Each metric's labels, and their values."""
    stats = pooled(list(records)).stats
    return {
        name: {label: set(parts) for label, parts in (summary.by or {}).items()}
        for name, summary in stats.items()
    }

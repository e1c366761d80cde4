"""What a transaction's pushes change about an attempt's senders, and which steps that reaches."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy

import sqlalchemy as sa
from sqlalchemy import bindparam

from rlvitals_service import launches
from rlvitals_service.steps import Sender, StepRange
from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.headcount import Headcount

_senders = schema.senders
_PLACE = (
    sa.update(_senders)
    .where(_senders.c.stream == bindparam("of_stream"))
    .where(_senders.c.attempt == bindparam("of_attempt"), _senders.c.number == bindparam("sender"))
    .values(finishes_from=bindparam("finishes"), superseded_from=bindparam("superseded"))
)


class ChangedSenders:
    """An attempt's senders once the roster is saved, placed anew among each other.

    Args:
        headcount: The senders before these pushes. It must not be used again.
        before: The senders that pushed, as they were, by number.
        pushed: The same senders as they are now, in order of `number`.

    Attributes:
        headcount: The senders after these pushes.
        headcount_before: How they ranked among each other before. It says nothing of progress.
        has_relaunch: Whether they showed a relaunch before these pushes, or do now.
        passed: Steps that some sender has newly finished, which matters to the incomplete ones.
        disturbed: Steps that may change even if they are complete.
    """

    def __init__(
        self,
        tx: Transaction,
        stream_id: int,
        attempt: int,
        headcount: Headcount,
        before: dict[int, Sender],
        pushed: Sequence[Sender],
    ) -> None:
        self.headcount = self.headcount_before = headcount
        self.before = before
        self.passed: list[StepRange] = []
        self.disturbed: list[StepRange] = []
        if self._may_have_moved(pushed) and not headcount.started_together(pushed):
            senders = replaced(headcount.senders, pushed)
            where = {"of_stream": stream_id, "of_attempt": attempt}
            tx.run_many(_PLACE, [where | row for row in self._place(senders)])
            self.headcount = Headcount(senders)
        else:
            headcount.update(pushed)
        senders = self.headcount.senders
        self.has_relaunch = self.headcount.has_relaunch or self.headcount_before.has_relaunch
        if self.headcount.has_relaunch != self.headcount_before.has_relaunch:
            self.disturbed += [
                (sender.superseded_from, sender.high_step)
                for sender in senders
                if sender.superseded_from is not None
            ]
        for number, old in before.items():
            self._compare(old, senders[number])

    def replaced_from_the_start(self) -> list[Sender]:
        """The senders that have just been superseded from the attempt's first steps on."""
        resumes = [each.resume_step for each in self.headcount_before.senders]
        start = min((step for step in resumes if step is not None), default=0) + 1
        changes = [(old, self.headcount.senders[number]) for number, old in self.before.items()]
        return [
            new
            for old, new in changes
            if new.is_superseded_at(start) and not old.is_superseded_at(start)
        ]

    def _may_have_moved(self, pushed: Iterable[Sender]) -> bool:
        """False for the usual pushes, from senders that are under way in the latest launch."""
        last_resume = self.headcount_before.last_resume
        for new in pushed:
            old = self.before[new.number]
            was = (old.has_records, old.resume_step, old.resumed_at)
            if was != (new.has_records, new.resume_step, new.resumed_at):
                return True
            if new.has_records and (old.superseded_from is not None or old.high_step < last_resume):
                return True
        return False

    def _place(self, senders: list[Sender]) -> Iterator[dict[str, int | None]]:
        placed = launches.place(senders)
        for number, sender in enumerate(senders):
            stored = (sender.finishes_from, sender.superseded_from)
            if (found := placed.get(number, stored)) != stored:
                if number not in self.before:  # `headcount_before` shares it, so change a copy.
                    self.before[number] = sender
                    sender = senders[number] = copy(sender)
                sender.finishes_from, sender.superseded_from = found
                yield {"sender": number, "finishes": found[0], "superseded": found[1]}

    def _compare(self, old: Sender, new: Sender) -> None:
        was = (old.finishes_from, old.finished_through)
        now = (new.finishes_from, new.finished_through)
        if was != now:
            self.passed += [*_without(now, was), (was[1] + 1, now[1])]
            # A sender's first `last` can take back steps that it seemed to finish by moving on.
            self.disturbed += _without(was, now)
        if old.gaps != new.gaps:
            self.disturbed += set(old.gaps or ()) ^ set(new.gaps or ())
        if not (old.has_records and self.has_relaunch):
            return
        if old.superseded_from != new.superseded_from:
            starts = [each.superseded_from for each in (old, new)]
            self.disturbed.append((min(s for s in starts if s is not None), old.high_step))
        if old.resume_step is None and new.resume_step is not None:
            # What it reported so far may now lie below the step at which it resumed.
            self.disturbed.append((old.high_step, old.high_step))
            if old.prior_step is not None:
                self.disturbed.append((0, old.prior_step))
        elif old.resume_step is not None and old.resume_step != new.resume_step:
            self.disturbed.append((new.resume_step or 0, old.resume_step))


def replaced(senders: Sequence[Sender], newer: Iterable[Sender]) -> list[Sender]:
    """A copy of an attempt's senders, with others in the places of their numbers or at the end."""
    return list({sender.number: sender for sender in (*senders, *newer)}.values())


def merged_ranges(ranges: Iterable[StepRange]) -> list[StepRange]:
    """The same steps in as few ranges as can hold them: 1-2, 3-3 and 7-7 give 1-3 and 7-7."""
    merged: list[StepRange] = []
    for first, last in sorted(each for each in ranges if each[0] <= each[1]):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return merged


def _without(steps: StepRange, others: StepRange) -> list[StepRange]:
    (first, last), (start, end) = steps, others
    if start > end:
        return [steps]
    return [(first, min(last, start - 1)), (max(first, end + 1), last)]

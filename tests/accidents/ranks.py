"""One simulated process: the reporter's own `Timeline`, with a list in place of its spool."""

from dataclasses import dataclass, field

import msgspec

from rlvitals import wire
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.records import END_OF_STEP
from rlvitals.reporting.timeline import StepHistory, Timeline
from rlvitals.warn_once import WarnOnce
from tests.accidents.truth import Stretch


@dataclass(eq=False)
class SimulatedSender:
    """`records` has all that it made, at their `seq`, and `backlog` those still to be sent."""

    identity: Identity
    stretch: Stretch
    records: list = field(default_factory=list)
    backlog: list = field(default_factory=list)
    lost: set = field(default_factory=set)

    def lose(self, records):
        self.lost |= {record.seq for record in records}
        self.backlog = [record for record in self.backlog if record.seq not in self.lost]

    def doubted_steps(self):
        """For each lost record, the steps from the one ended before it to the one ended after."""
        ends = [record for record in self.records if record.last and record.seq not in self.lost]
        for seq in self.lost:
            before = [record.step for record in ends if record.seq < seq]
            after = [record.step for record in ends if record.seq > seq]
            around = [*before[-1:], self.records[seq].step, *after[:1]]
            yield range(min(around), max(around) + 1)


class Process:
    """One rank's process.

    Attributes:
        skew: How far its clock is ahead.
        unreachable_until: Until this true time it only spools. Once dead, its spool waits as long.
        heard_at: When its rank was last heard in this launch, or else when the launch began.
        ending: Fields of its last push. None while it lives, and empty if it was killed.
    """

    def __init__(self, job, identity, skew):
        self.job, self.skew, self.first = job, skew, job.step
        self.rank = identity.rank
        self.senders = [SimulatedSender(identity, job.stretches[-1])]
        self.reporters = [StepHistory()]
        self.timeline = Timeline(self._next_sender, WarnOnce(identity.run))
        self.unreachable_until, self.ending, self.was_heard = 0.0, None, False
        self.heard_at = job.now

    @property
    def clock(self):
        return self.job.now + self.skew

    def log(self, step, stats, reporter=0):
        for made in self.timeline.translate(
            [(step, stats, None, self.clock, self.reporters[reporter])]
        ):
            if isinstance(made, wire.Record):
                sender = self.senders[-1]
                record = msgspec.structs.replace(made, seq=len(sender.records))
                sender.records.append(record)
                sender.backlog.append(record)

    def end_step(self, step):
        for reporter in range(len(self.reporters)):
            self.log(step, END_OF_STEP, reporter)

    def take_pushes(self):
        """A heartbeat and then the backlog. Only a live process can say what time it is."""
        pushes, current = [], self.senders[-1]
        live = {"sent_at": self.clock} if self.ending is None else {}
        if live:
            self.was_heard, self.heard_at = True, self.job.now
            waiting = current.backlog[0].seq if current.backlog else len(current.records)
            pushes.append(_push(current, [], next_seq=waiting, **live))
        for sender in self.senders:
            records, sender.backlog = sender.backlog, []
            if records:
                pushes.append(_push(sender, records, **live))
            ended = [record.step for record in records if record.last]
            sender.stretch.known_from = min([sender.stretch.known_from, *ended])
        if self.ending:
            pushes.append(_push(current, [], next_seq=len(current.records), **self.ending))
        return pushes

    def _next_sender(self, _new_training):
        old = self.senders[-1].identity
        new = msgspec.structs.replace(old, started=self.clock, rollbacks=old.rollbacks + 1)
        self.senders.append(SimulatedSender(new, self.job.stretches[-1]))
        return new


def _push(sender, records, **fields):
    identity = msgspec.structs.asdict(sender.identity)
    return {**identity, "gapless": True, "records": msgspec.to_builtins(records), **fields}

"""The rules for how far a sender has got, and for which attempt counts at a step.

`launches` has the rules for the processes within an attempt, and `numbering` those for repeated
and lost records. All three are pure. `store.closing` applies them, and docs/launches.md says them
in words.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum

import msgspec

from rlvitals import catalog
from rlvitals.wire import MAX_INTEGER

EVAL_ROLE = catalog.EVAL_ROLE
"""Evaluations come in any order, so repeating one replaces that step and rolls back no others."""
ALL_SENDERS = -1
"""The value of `reporters` that has every sender's bit set."""

_LEAP_STEPS = 100

StepRange = tuple[int, int]
"""A first and a last step. It is empty if the last is lower."""
ResumeSteps = Mapping[int, int | None]
"""For each attempt, the step at which it resumed: the lowest that it marked `last`, if any."""


class State(IntEnum):
    """How far a step has got. The least finished of several steps is their minimum."""

    OPEN = 0
    """Still waiting for some rank."""
    PARTIAL = 1
    """Closed without some rank or record. It becomes complete if what is missing arrives."""
    COMPLETE = 2
    """Closed because every rank has finished it."""


class Sender(msgspec.Struct, gc=False):
    """One process of one rank, in one attempt. The fields are columns of the table `senders`.

    Attributes:
        number: Its place among the attempt's senders, from 0, and its bit in a step's `reporters`.
        started: When the process began reporting, by its own clock, or 0 if it does not say.
            This tells a rank's processes apart, and orders them.
        high_step: The highest step that it reported, or -1.
        last_step: The highest step for which it sent a record marked `last`, if any.
        heard_at: When its latest push was stored, by the sidecar's clock.
        heartbeats: Whether it has sent a heartbeat. If so, its silence means trouble.
        closed: Whether it has said that it will send no more.
        error: The exception on which it ended, if it did. It is then not `closed`.
        given_attempt: The attempt in its pushes if that was a default, which `attempt` may replace.
        rollbacks: How often its process had rolled back or begun again before it.
        clock_offset: The seconds to add to its times to put them on the sidecar's clock.
        active_at: When it measured its latest record, by the sidecar's clock.
        resume_step: The lowest step that it marked `last`. It stays None for evaluations.
        resumed_at: When it first ended a step, by the sidecar's clock.
        prior_step: The second highest step that it marked `last`, or reported if it marks none.
        strayed: Whether it leapt to a far step, and then went on from where it had been.
        finishes_from: It says nothing of a lower step that it did not report. See `launches.place`.
        superseded_from: From this step on, a later process has taken over from it.
        gaps: The steps that its lost records may have belonged to, if it lost any.
    """

    attempt: int
    number: int
    rank: int
    world_size: int
    started: float
    high_step: int = -1
    last_step: int | None = None
    heard_at: float = 0.0
    heartbeats: bool = False
    closed: bool = False
    error: str | None = None
    given_attempt: int | None = None
    rollbacks: int = 0
    clock_offset: float = 0.0
    active_at: float = 0.0
    resume_step: int | None = None
    resumed_at: float | None = None
    prior_step: int | None = None
    strayed: bool = False
    finishes_from: int = 0
    superseded_from: int | None = None
    gaps: list[StepRange] | None = None

    @property
    def began(self) -> float:
        """When it started, by the sidecar's clock."""
        return self.started + self.clock_offset

    @property
    def order(self) -> tuple[float, float, int]:
        """Sorts senders from the oldest to the newest."""
        return self.started + self.clock_offset, self.started, self.rollbacks

    @property
    def has_records(self) -> bool:
        return self.high_step >= 0

    @property
    def top_step(self) -> int:
        """The highest step that it marked `last`, or reported if it marks none."""
        return self.high_step if self.last_step is None else self.last_step

    @property
    def reached_step(self) -> int:
        """The highest step that it reported, short of any leap."""
        top = self.top_step
        if self.prior_step is not None and is_leap(self.prior_step, top):
            return self.prior_step
        return top if is_leap(top, self.high_step) else self.high_step

    @property
    def finished_through(self) -> int:
        """The step up to and including which this process has finished everything.

        A sender that never marks a record `last` finishes a step by moving on, or by closing.
        A leap may be a mistake, so it does not finish the steps that it passes over.
        """
        last, prior = self.last_step, self.prior_step
        top = self.high_step if last is None else last
        if self.closed:
            return (prior or 0) if self.strayed else top
        if prior is not None and is_leap(prior, top):
            return prior - 1 if last is None and self.strayed else prior
        return top - 1 if last is None else top

    def advance(self, step: int, last: bool, in_order: bool) -> None:
        """Take in a new record. It is `in_order` unless one that was made later came before it."""
        if last and self.last_step is None:
            self.last_step, self.prior_step, self.strayed = step, None, False
        elif last or self.last_step is None:
            top, prior = self.top_step, self.prior_step
            if step > top:
                if not self.strayed:
                    self.prior_step = top if top >= 0 else None
                self.last_step, self.strayed = (step if last else None), False
            elif step < top and (prior is None or step > prior) and not self.is_stray(step):
                self.prior_step = step
                self.strayed = (in_order or bool(self.strayed)) and is_leap(step, top)
        self.high_step = max(self.high_step, step)

    def is_stray(self, step: int) -> bool:
        return bool(self.strayed) and is_leap(self.prior_step or 0, step)

    def is_superseded_at(self, step: int) -> bool:
        return self.superseded_from is not None and step >= self.superseded_from


def is_leap(start: int, end: int) -> bool:
    """Whether `end` is so far beyond `start` that it may be a stray step."""
    return end > _within_reach(start)


def _within_reach(step: int) -> int:
    return max(step + _LEAP_STEPS, 2 * step)


def highest_real_step(senders: Sequence[Sender]) -> int:
    """A bound that leaves out these senders' stray steps, and none that they really reached."""
    reached, has_stray = 0, False
    for sender in senders:
        real = (sender.prior_step or 0) if sender.strayed else sender.top_step
        reached = max(reached, real)
        has_stray |= is_leap(real, sender.high_step)
    return _within_reach(reached) if has_stray else MAX_INTEGER


def counted_senders(senders: Iterable[Sender], reporters: int) -> list[Sender]:
    """The newest process of each rank, among those that have the newest one's world size.

    Args:
        reporters: A bit for each sender to choose from.
    """
    found = [sender for sender in senders if reporters >> sender.number & 1]
    return one_for_each_rank(sorted(found, key=lambda sender: (sender.order, sender.world_size)))


def one_for_each_rank(preferred_last: list[Sender]) -> list[Sender]:
    """The last sender of each rank, among those that have the last one's world size."""
    size = preferred_last[-1].world_size if preferred_last else 0
    return list({each.rank: each for each in preferred_last if each.world_size == size}.values())


def oldest_live_attempt(step: int, resumes: ResumeSteps) -> int:
    """The oldest attempt that is not superseded at `step`.

    An attempt that resumes at some step supersedes all earlier attempts from that step on. It does
    so even where it has not arrived yet, because their later steps trained a policy that is gone.
    """
    resumed = [attempt for attempt, start in resumes.items() if start is not None and start <= step]
    return max(resumed, default=0)


def counted_attempt(
    role: str, step: int, reported: Collection[int], resumes: ResumeSteps
) -> int | None:
    """Which of the attempts that `reported` a step counts, or None if all are superseded.

    The oldest live attempt wins. So what a new attempt logs before the step at which it resumes,
    such as a setting at step 0, does not displace the history that it builds on.
    """
    if role == EVAL_ROLE:
        return max(reported, default=None)
    oldest = oldest_live_attempt(step, resumes)
    return min((attempt for attempt in reported if attempt >= oldest), default=None)

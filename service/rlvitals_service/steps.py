"""The rules for when a step is finished, and for whose records it counts.

A job can restart in two ways, and each has its own rules here:

- As a new *attempt*. `counted_attempt` chooses between the attempts that reported a step.
- As new processes in the same attempt. `counted_senders` chooses between a rank's processes.

These are pure functions of what has been received, so any order of arrival gives the same result.
`store.closing` applies them to the database.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum

import msgspec

EVAL_ROLE = "eval"
"""Evaluations come in any order, so repeating one replaces that step and rolls back no others."""
ALL_SENDERS = -1
"""The value of `reporters` that has every sender's bit set."""

ResumeSteps = Mapping[int, int | None]
"""For each attempt, the step at which it resumed: the lowest that it marked `last`, if any."""


class State(IntEnum):
    """How far a step has got. The least finished of several steps is their minimum."""

    OPEN = 0
    """Still waiting for some rank."""
    PARTIAL = 1
    """Closed by the timeout, without some rank. It becomes complete if that rank catches up."""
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

    @property
    def finished_through(self) -> int:
        """The step up to and including which this process has finished everything.

        A sender that never marks a record `last` finishes a step by moving on, or by closing.
        """
        if self.last_step is not None:
            return self.last_step
        return self.high_step if self.closed else self.high_step - 1


def counted_senders(senders: Iterable[Sender], reporters: int) -> list[Sender]:
    """The senders whose records count at a step, at most one for each rank.

    Of a rank's processes that reported the step, the newest counts. If the job was relaunched at
    another size, only the processes with the newest one's world size count.

    Args:
        senders: All the senders of the step's attempt.
        reporters: A bit for each sender that reported the step.
    """
    oldest_first = sorted(
        (sender for sender in senders if reporters >> sender.number & 1),
        key=lambda sender: (sender.started, sender.world_size),
    )
    newest_by_rank = {sender.rank: sender for sender in oldest_first}
    return [
        sender
        for sender in newest_by_rank.values()
        if sender.world_size == oldest_first[-1].world_size
    ]


def finished_ranks(step: int, senders: Iterable[Sender], counted: Sequence[Sender]) -> int:
    """How many ranks have finished a step. The step is complete when that is the world size.

    A rank can finish a step without reporting it, by finishing a later one. But once a newer
    process of that rank has reported the step, the older one's progress no longer finishes it.

    Args:
        senders: All the senders of the step's attempt.
        counted: The step's `counted_senders`.
    """
    world_size = counted[0].world_size
    counted_start = {sender.rank: sender.started for sender in counted}
    return len(
        {
            sender.rank
            for sender in senders
            if sender.finished_through >= step
            and sender.world_size == world_size
            and sender.started >= counted_start.get(sender.rank, 0.0)
        }
    )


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
        return max(reported)
    oldest = oldest_live_attempt(step, resumes)
    return min((attempt for attempt in reported if attempt >= oldest), default=None)


def has_seq(seen: Sequence[int], seq: int) -> bool:
    """Whether a sender has already delivered the record numbered `seq`.

    `seen` holds the starts and ends of half-open ranges, in order: [0, 3, 5, 6] means 0, 1, 2
    and 5. A sender without gaps therefore takes two numbers, however long it runs.
    """
    return bisect_right(seen, seq) % 2 == 1


def add_seq(seen: list[int], seq: int) -> None:
    """Add a `seq` that is not in `seen` yet, joining it to the ranges that it touches."""
    index = bisect_right(seen, seq)
    seen[index:index] = [seq, seq + 1]
    if index + 2 < len(seen) and seen[index + 2] == seq + 1:
        del seen[index + 1 : index + 3]
    if index > 0 and seen[index - 1] == seq:
        del seen[index - 1 : index + 1]

"""When a step is closed and whose records it counts.

These are pure functions of what has been received, so any order of arrival gives the same result.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum

import msgspec

EVAL_ROLE = "eval"


class State(IntEnum):
    """Ordered so that the least finished of several steps is their minimum."""

    OPEN = 0
    PARTIAL = 1
    COMPLETE = 2


class Sender(msgspec.Struct, gc=False):
    """One process of one rank, in one attempt.

    Attributes:
        number: Its bit in a step's `reporters`.
        high_step: The highest step that it reported, or -1.
        last_step: The highest step that it marked `last`, if any.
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

    @property
    def finished(self) -> int:
        """The step up to which this process has finished everything."""
        if self.last_step is not None:
            return self.last_step
        return self.high_step if self.closed else self.high_step - 1


def counted_senders(senders: Iterable[Sender], reporters: int) -> list[Sender]:
    """Each rank's latest process among a step's `reporters`, if it has the latest world size."""
    ordered = sorted(
        (sender for sender in senders if reporters >> sender.number & 1),
        key=lambda sender: (sender.started, sender.world_size),
    )
    latest = {sender.rank: sender for sender in ordered}
    return [sender for sender in latest.values() if sender.world_size == ordered[-1].world_size]


def finished_ranks(step: int, senders: Iterable[Sender], counted: Sequence[Sender]) -> int:
    """How many ranks have finished a step. A process can't finish what its successor is redoing."""
    world_size = counted[0].world_size
    since = {sender.rank: sender.started for sender in counted}
    return len(
        {
            sender.rank
            for sender in senders
            if sender.finished >= step
            and sender.world_size == world_size
            and sender.started >= since.get(sender.rank, 0.0)
        }
    )


def oldest_live_attempt(step: int, resumes: Mapping[int, int | None]) -> int:
    """The attempt that has superseded all earlier ones at `step`.

    `resumes` gives the lowest step that each attempt marked `last`, or None.
    """
    return max(
        (a for a, start in resumes.items() if start is not None and start <= step), default=0
    )


def counted_attempt(
    role: str, step: int, reported: Collection[int], resumes: Mapping[int, int | None]
) -> int | None:
    """Which of the attempts that `reported` a step counts. None after a rollback past all."""
    if role == EVAL_ROLE:
        return max(reported)
    oldest = oldest_live_attempt(step, resumes)
    return min((attempt for attempt in reported if attempt >= oldest), default=None)


def has_seq(seen: Sequence[int], seq: int) -> bool:
    """`seen` holds the edges of half-open ranges, so a gapless stream takes two numbers."""
    return bisect_right(seen, seq) % 2 == 1


def add_seq(seen: list[int], seq: int) -> None:
    """Add a `seq` that is not in `seen` yet."""
    at = bisect_right(seen, seq)
    joins_left = at > 0 and seen[at - 1] == seq
    joins_right = at < len(seen) and seen[at] == seq + 1
    seen[at - joins_left : at + joins_right] = [seq] * (not joins_left) + [seq + 1] * (
        not joins_right
    )

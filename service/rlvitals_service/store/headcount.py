"""Running totals over an attempt's senders, so that a push costs the same however many there are.

`launches.Lineup` has the rules, and looks at every sender for each answer. But from some step on,
only the latest launch matters, and its ranks are all at the same few steps. A `Headcount` answers
for those steps from how many ranks are at each, and asks a `Lineup` about the earlier ones.

A set of senders is an integer, with a bit for each `Sender.number`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import inf

from rlvitals_service.launches import Lineup, Progress
from rlvitals_service.steps import ALL_SENDERS, Sender, StepRange, counted_senders

_SET_BIT = re.compile("1")


def _position(sender: Sender) -> tuple[int, int | None, tuple[StepRange, ...]]:
    """All that says whether a sender has passed a step, and whether it lost records there."""
    return sender.finished_through, sender.last_step, tuple(sender.gaps or ())


def _bits(senders: Iterable[Sender]) -> int:
    return sum(1 << sender.number for sender in senders)


class _JointStart:
    """Whether senders are one launch, all of which began before any of them ended a step.

    If they also resume at one step, `launches.place` has nothing to say about any of them.
    """

    def __init__(self) -> None:
        self._number_by_rank: dict[int, int] = {}
        self._world_sizes: set[int] = set()
        self._resume_steps: set[int] = set()
        self._last_began, self._first_end = -inf, inf
        self._holds = True

    def holds_with(self, senders: Iterable[Sender]) -> bool:
        """Add senders, or their later states. Once it is false, it stays so."""
        for sender in senders:
            if self._holds and sender.has_records:
                self._world_sizes.add(sender.world_size)
                if sender.resume_step is not None:
                    self._resume_steps.add(sender.resume_step)
                self._last_began = max(self._last_began, sender.began)
                self._first_end = min(self._first_end, sender.resumed_at or inf)
                self._holds = (
                    self._number_by_rank.setdefault(sender.rank, sender.number) == sender.number
                    and len(self._world_sizes) == 1
                    and len(self._resume_steps) <= 1
                    and self._last_began <= self._first_end
                    and (sender.finishes_from, sender.superseded_from) == (0, None)
                )
        return self._holds


class Headcount:
    """One attempt's senders. Its *members* are those of the latest launch that have records.

    Attributes:
        senders: In order of `number`, which is therefore the index.
        has_relaunch: As in `Lineup`.
        last_resume: If it has a relaunch, the highest step at which a sender resumed. Otherwise -1.
    """

    def __init__(self, senders: list[Sender]) -> None:
        self.senders = senders
        self._lineup: Lineup | None = None  # Made when it is needed, after any change.
        self._count_afresh()

    @property
    def lineup(self) -> Lineup:
        if self._lineup is None:
            self._lineup = Lineup(self.senders)
        return self._lineup

    def started_together(self, pushed: Iterable[Sender]) -> bool:
        """Whether no sender needs placing, even with these new states. See `_JointStart`."""
        return self._joint_start.holds_with(pushed)

    def update(self, pushed: Sequence[Sender]) -> None:
        """Take the new states of senders that need no placing, in order of `number`."""
        is_countable = True
        self._lineup = None
        for sender in pushed:
            number = sender.number
            is_member = self._members >> number & 1
            if is_member:
                self._leave(self.senders[number])
            self.senders[number : number + 1] = [sender]
            if is_member or (sender.has_records and self.started_together([sender])):
                self._join(sender)
            elif sender.has_records:
                is_countable = False
        if not is_countable:
            self._count_afresh()

    def among(self, senders: int) -> Iterator[Sender]:
        """The senders of a set, in order of `number`."""
        return (self.senders[bit.start()] for bit in _SET_BIT.finditer(f"{senders:b}"[::-1]))

    def stands(self, step: int, reporters: int) -> bool:
        """See `Lineup.stands`."""
        if not self.has_relaunch or self._is_settled(step, reporters):
            return True
        return self.lineup.stands(step, reporters)

    def counted(self, step: int, reporters: int) -> int:
        """See `Lineup.counted`."""
        if not self.has_relaunch:
            return reporters
        if self._is_settled(step, reporters):
            return reporters & self._members
        return _bits(self.lineup.counted(step, reporters))

    def progress(self, step: int, counted: int) -> Progress:
        """See `Lineup.progress`."""
        if not self._is_settled(step, counted):
            return self.lineup.progress(step, list(self.among(counted)))
        passed = whole = 0
        for (finished_through, last_step, gaps), ranks in self._positions.items():
            if last_step == step or finished_through >= step:
                passed += ranks
                if not (gaps and any(first <= step <= last for first, last in gaps)):
                    whole += ranks
        return Progress(passed, whole)

    def world_size(self, counted: int) -> int:
        """That of a step's counted senders, which all have the same."""
        return self.senders[counted.bit_length() - 1].world_size

    def is_stray(self, step: int, counted: int) -> bool:
        """Whether the step is a stray of any of its counted senders."""
        strayed = counted & self._strayed
        return bool(strayed) and any(sender.is_stray(step) for sender in self.among(strayed))

    def _is_settled(self, step: int, reporters: int) -> bool:
        """Whether members reported the step, and no other sender can matter to it."""
        return step >= self._settled_from and bool(reporters & self._members)

    def _count_afresh(self) -> None:
        self.has_relaunch = self.lineup.has_relaunch
        self.last_resume = -1
        if self.has_relaunch:
            self.last_resume = max(sender.resume_step or 0 for sender in self.senders)
        self._joint_start = _JointStart()
        self._joint_start.holds_with(self.senders)

        working = [sender for sender in self.senders if sender.has_records]
        newest = counted_senders(working, ALL_SENDERS)
        members = [sender for sender in newest if sender.superseded_from is None]
        self._members = _bits(members)
        self._strayed = _bits(sender for sender in working if sender.strayed)
        self._positions = Counter(map(_position, members))
        self._settled_from = self._first_settled_step(working, {each.number for each in members})

    def _first_settled_step(self, working: Sequence[Sender], members: set[int]) -> int:
        """From this step on, every member has resumed, and every other sender has ended."""
        is_placed = self.has_relaunch or any(sender.finishes_from for sender in working)
        bounds = [0]
        for sender in working:
            if sender.number in members:
                if is_placed:
                    bounds += (sender.finishes_from, sender.resume_step or 0)
            elif self.has_relaunch and sender.superseded_from is not None:
                bounds.append(sender.superseded_from)
            else:
                bounds.append(sender.high_step + 1)
        return max(bounds)

    def _join(self, sender: Sender) -> None:
        bit = 1 << sender.number
        self._members |= bit
        self._strayed = self._strayed | bit if sender.strayed else self._strayed & ~bit
        self._positions[_position(sender)] += 1

    def _leave(self, sender: Sender) -> None:
        position = _position(sender)
        if others := self._positions.pop(position) - 1:
            self._positions[position] = others

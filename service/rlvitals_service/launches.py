"""The rules for launches: which came later, whose records count, and who has finished a step.

A new sender is first filed under an attempt. Several launches can share one, as when every launch
says 0, so `place` then works out where each of its senders gives way to a later one. A `Lineup`
reads the result for one step. docs/launches.md has the same rules in words.
"""

from bisect import insort
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from rlvitals import wire
from rlvitals_service.steps import ALL_SENDERS, Sender, counted_senders, one_for_each_rank

_CLOCK_TOLERANCE_SECONDS = 5.0  # A smaller difference may be only the push's time on the way.
_EARLIEST_CLOCK_ATTEMPT = 10**9
_DAY_SECONDS = 86_400


def clock_offset(push: wire.Push, now: float, same_rank: Iterable[Sender]) -> float:
    """The seconds to add to a new sender's times to put them on the sidecar's clock."""
    if push.clock_offset is not None:
        return push.clock_offset
    if push.started is None:
        return 0.0
    if push.sent_at is not None:
        offset = now - push.sent_at
        return offset if abs(offset) > _CLOCK_TOLERANCE_SECONDS else 0.0
    if push.started <= now + _CLOCK_TOLERANCE_SECONDS:
        return 0.0
    # It can't have started in the future. If this is the late spool of a machine whose clock is
    # ahead, then the process that followed it there shows by how much.
    later = [each.clock_offset for each in same_rank if each.started > push.started]
    return min([now - push.started, *later])


def has_default_attempt(push: wire.Push) -> bool:
    """Whether nobody chose the attempt. Reporters fall back on the launch's time, or on 0."""
    if not push.started or push.imported:
        return False
    if push.default_attempt is not None:
        return push.default_attempt
    is_time = push.attempt > _EARLIEST_CLOCK_ATTEMPT
    return push.attempt == 0 or (is_time and abs(push.attempt - push.started) < _DAY_SECONDS)


class FiledLaunches(NamedTuple):
    """The senders of an attempt that share a `given_attempt`.

    Attributes:
        first_began: When the first of them with records began, if any has records.
        last_began: When the last of them began. One that is still loading outranks a late spool.
    """

    attempt: int
    given_attempt: int | None
    first_began: float | None
    last_began: float


def file_attempt(push: wire.Push, began: float, filed: Iterable[FiledLaunches]) -> int:
    """The attempt for a new sender whose own is a default, such that later starts sort higher.

    Only a push that says `default_attempt` is sorted among attempts that somebody chose.
    """
    given = push.attempt
    earlier, later = [], []
    for each in filed:
        if given and each.given_attempt == given:
            return each.attempt  # Another rank of the same launch was here first.
        if each.given_attempt is not None or push.default_attempt:
            if each.first_began is not None and each.first_began <= began:
                earlier.append((each.attempt, each.given_attempt == given))
            if each.last_began > began:
                later.append(each.attempt)
    floor, is_alike = max(earlier, default=(-1, False))
    attempt = given if given >= floor else floor if is_alike else floor + 1
    return min([attempt, wire.MAX_INTEGER, *(ceiling for ceiling in later if ceiling >= floor)])


class _Process(NamedTuple):
    """A sender with records, how many of its rank came before it, and the latest of those."""

    sender: Sender
    generation: int
    predecessor: Sender | None


def place(senders: Iterable[Sender]) -> dict[int, tuple[int, int | None]]:
    """The `finishes_from` and `superseded_from` of an attempt's senders, by their numbers.

    A process supersedes older ones from the step at which it resumed: those of its own rank, those
    of another world size, and those that `_was_left_behind`. One that began after any had ended a
    step finishes nothing below its own first, since its rank's earlier process may yet be heard.
    """
    processes = _oldest_first(senders)
    first_end = min((p.sender.resumed_at or inf for p in processes), default=inf)
    placed = {}
    rank_resumes: dict[int, int] = {}
    # The ranks of one launch share a key, so a sender is compared with one process of each launch.
    keys: list[tuple[int, int, int]] = []
    openers: dict[tuple[int, int, int], _Process] = {}
    for process in reversed(processes):
        sender = process.sender
        superseded_from = rank_resumes.get(sender.rank)
        for key in keys:
            resume = key[0]
            if resume > sender.high_step or (
                superseded_from is not None and resume >= superseded_from
            ):
                break
            if _was_left_behind(process, openers[key]):
                superseded_from = resume
        finishes_from = 0
        if first_end < inf and (process.generation > 0 or sender.began > first_end):
            finishes_from = wire.MAX_INTEGER if sender.resume_step is None else sender.resume_step
        placed[sender.number] = (finishes_from, superseded_from)
        if (own_resume := sender.resume_step) is not None:
            rank_resumes[sender.rank] = min(own_resume, rank_resumes.get(sender.rank, own_resume))
            key = (own_resume, process.generation, sender.world_size)
            if key not in openers:
                insort(keys, key)
            openers[key] = process
    return placed


def _oldest_first(senders: Iterable[Sender]) -> list[_Process]:
    """Senders without `started` are left out, because nothing shows which came first."""
    known = [sender for sender in senders if sender.has_records and sender.started]
    processes = []
    latest: dict[int, _Process] = {}
    for sender in sorted(known, key=lambda sender: (sender.order, sender.world_size)):
        if before := latest.get(sender.rank):
            latest[sender.rank] = _Process(sender, before.generation + 1, before.sender)
        else:
            latest[sender.rank] = _Process(sender, 0, None)
        processes.append(latest[sender.rank])
    return processes


def _was_left_behind(older: _Process, newer: _Process) -> bool:
    """Whether `older` belongs to a launch that had ended when `newer` began."""
    old, new, replaced = older.sender, newer.sender, newer.predecessor
    if old.world_size != new.world_size:
        return old.order < new.order
    if replaced is None:
        # Its predecessor was never heard, or it only started late. Then it would not go back.
        went_back = (new.resume_step or 0) < (old.resume_step or 0)
        return went_back and old.active_at < new.began and not old.closed
    came_after = old.began > replaced.active_at
    is_alike = older.generation == newer.generation and old.resume_step in (None, new.resume_step)
    if is_alike and (came_after or old.rollbacks == new.rollbacks > 0):
        return False  # They were relaunched, or rolled back, together.
    went_further = old.reached_step > replaced.reached_step
    if old.active_at < new.began:
        return not (old.closed and went_further)
    return not (went_further or came_after or older.generation >= newer.generation)


def by_launch(senders: Iterable[Sender]) -> list[list[Sender]]:
    """An attempt's senders that have records, as launches, in the order of their arrival.

    A launch ends where one of its ranks comes again, or the world size changes.
    """
    found: list[dict[int, Sender]] = []
    size = 0
    for sender in sorted(senders, key=lambda sender: sender.number):
        if sender.has_records:
            if sender.world_size != size or sender.rank in found[-1]:
                found.append({})
            found[-1][sender.rank], size = sender, sender.world_size
    return [list(ranks.values()) for ranks in found]


def before_relaunch(senders: Iterable[Sender], launch: int) -> "Lineup":
    """An attempt's lineup as it was before any launch that came after this one of `by_launch`."""
    kept = [sender for each in by_launch(senders)[: launch + 1] for sender in each]
    placed = place(kept)
    return Lineup(
        replace(sender, superseded_from=placed.get(sender.number, (0, None))[1]) for sender in kept
    )


class Progress(NamedTuple):
    """How many ranks have passed a step, and how many of those lost no record near it."""

    passed: int
    whole: int


class Lineup:
    """One attempt's senders. `reporters` always has a bit for each that reported the step."""

    def __init__(self, senders: Iterable[Sender]) -> None:
        self.senders = list(senders)
        self._working = working = [sender for sender in self.senders if sender.high_step >= 0]
        self._has_latecomer = any(sender.finishes_from for sender in working)
        self.has_relaunch = (
            len({sender.rank for sender in working}) < len(working)
            or len({sender.world_size for sender in working}) > 1
            # Only a sender with heartbeats can be expected to close. Without them, it may be a
            # rank that simply ran before the next one.
            or any(sender.superseded_from is not None and sender.heartbeats for sender in working)
        )

    def stands(self, step: int, reporters: int) -> bool:
        """Whether any of the step's reporters is not superseded there."""
        return not self.has_relaunch or any(
            reporters >> sender.number & 1 and not sender.is_superseded_at(step)
            for sender in self._working
        )

    def counted(self, step: int, reporters: int) -> list[Sender]:
        """The senders whose records make up a step, at most one for each rank.

        If all are superseded, the step does not count, but it is still pooled so as to be read.
        """
        found = [sender for sender in self._working if reporters >> sender.number & 1]
        if not self.has_relaunch:
            return found
        found = [sender for sender in found if not sender.is_superseded_at(step)] or found
        found.sort(key=lambda sender: (sender.order, sender.world_size))
        # What a process logs below the step at which it resumes displaces no history.
        early = [sender for sender in found if (sender.resume_step or 0) > step]
        resumed = [sender for sender in found if (sender.resume_step or 0) <= step]
        return one_for_each_rank(early[::-1] + resumed)

    def progress(self, step: int, counted: Sequence[Sender]) -> Progress:
        """A rank can pass a step without reporting it, by finishing a later one."""
        candidates = self._working
        if self.has_relaunch or self._has_latecomer:
            reporter = {sender.rank: sender for sender in counted}
            newest = max(sender.began for sender in counted)
            candidates = [
                sender
                for sender in candidates
                if reporter.get(sender.rank) is sender
                or (
                    sender.world_size == counted[0].world_size
                    and sender.finishes_from <= step
                    and not sender.is_superseded_at(step)
                    # Nor does an earlier launch finish a step below the one at which it resumed.
                    and not ((sender.resume_step or 0) > step and (sender.resumed_at or 0) < newest)
                    and sender.order >= reporter.get(sender.rank, sender).order
                )
            ]
        passed = [s for s in candidates if s.last_step == step or s.finished_through >= step]
        ranks = {sender.rank for sender in passed}
        damaged = {
            sender.rank
            for sender in passed
            if sender.gaps and any(first <= step <= last for first, last in sender.gaps)
        }
        return Progress(len(ranks), len(ranks - damaged))


def current_senders(senders: Sequence[Sender], silent_before: float) -> list[Sender]:
    """The processes that say how a run is doing: one for each rank of its latest launch.

    A process that has logged nothing may be a bystander, such as a script that only imports the
    trainer. It stands for its rank, or for a new launch, only once those before it have stopped.

    Args:
        senders: Those of the latest attempt that has records, and of any higher attempt.
        silent_before: A sender that was last heard before this time has stopped.
    """
    if not (working := [sender for sender in senders if sender.has_records]):
        return _newest_launch(senders)
    working = counted_senders(working, ALL_SENDERS)
    launch = (working[0].attempt, working[0].world_size)
    by_rank = {sender.rank: sender for sender in working}
    idle = sorted((each for each in senders if not each.has_records), key=lambda each: each.order)

    def is_live(sender: Sender) -> bool:
        return not (sender.closed or sender.error) and sender.heard_at >= silent_before

    def follows(sender: Sender, active_at: float, heard_at: float) -> bool:
        outlived = sender.error is not None and heard_at > sender.heard_at
        return not sender.closed and sender.began >= active_at and not outlived

    if not any(map(is_live, working)):
        active_at = max(sender.active_at for sender in working)
        heard_at = max((s.heard_at for s in working if not (s.closed or s.error)), default=0.0)
        if relaunched := [sender for sender in idle if follows(sender, active_at, heard_at)]:
            return _newest_launch(relaunched)
    for sender in idle:
        if (sender.attempt, sender.world_size) == launch:
            before = by_rank.get(sender.rank)
            if (
                before is None
                or not before.has_records
                or (not is_live(before) and follows(sender, before.active_at, before.heard_at))
            ):
                by_rank[sender.rank] = sender
    return _without_earlier_launch(list(by_rank.values()), senders, silent_before)


def _without_earlier_launch(
    newest: Sequence[Sender], senders: Iterable[Sender], silent_before: float
) -> list[Sender]:
    """Leave out of each rank's `newest` process those that had failed before another's relaunch.

    Such a rank's new process may just be slower to start. It is then one that is yet to be heard.
    """
    first_began: dict[int, float] = {}
    for sender in senders:
        if sender.has_records:
            first_began[sender.rank] = min(sender.began, first_began.get(sender.rank, inf))
    relaunched = [s for s in newest if s.began > first_began.get(s.rank, inf) and not s.rollbacks]
    latest = max(relaunched, key=lambda sender: sender.began, default=None)

    def had_failed(sender: Sender) -> bool:
        if latest is None or sender is latest or sender.closed or not sender.has_records:
            return False
        if sender.active_at >= latest.began:
            return False
        return sender.error is not None or sender.heard_at < min(silent_before, latest.began)

    return [sender for sender in newest if not had_failed(sender)]


def _newest_launch(senders: Sequence[Sender]) -> list[Sender]:
    """Among processes that have logged nothing. One that closed gives way to any that has not."""
    senders = [sender for sender in senders if not sender.closed] or senders
    attempt = max(sender.attempt for sender in senders)
    return counted_senders([each for each in senders if each.attempt == attempt], ALL_SENDERS)

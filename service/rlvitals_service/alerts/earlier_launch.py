"""Finding the launch that an alert fired on, once a later one has redone its steps."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

import msgspec

from rlvitals_service import launches
from rlvitals_service.alerts.model import Alert
from rlvitals_service.steps import Sender
from rlvitals_service.store import streams
from rlvitals_service.store.database import Transaction


class EarlierLaunch(msgspec.Struct):
    """How to read one role's steps as they were before a rollback.

    Attributes:
        attempt: For the query parameter of that name.
        launch: Likewise. Null unless a later launch shares the attempt.
        last_step: The highest step that the launch reached.
        redone_from: The step to which the run went back, if it has ended a step since.
    """

    attempt: int
    launch: int | None
    last_step: int
    redone_from: int | None


class StoredLaunch(NamedTuple):
    """The processes of one launch of a role. `number` is its place within its attempt."""

    attempt: int
    number: int
    senders: Sequence[Sender]

    @property
    def resume_step(self) -> float:
        return min((s.resume_step for s in self.senders if s.resume_step is not None), default=inf)

    @property
    def resumed_at(self) -> float:
        return min(sender.resumed_at or inf for sender in self.senders)

    @property
    def last_step(self) -> int:
        return max(sender.high_step for sender in self.senders)

    @property
    def heard_at(self) -> float:
        return max(sender.heard_at for sender in self.senders)


def launches_of(tx: Transaction, stream: streams.Stream) -> list[StoredLaunch]:
    """Oldest first."""
    return [
        StoredLaunch(attempt, number, senders)
        for attempt in sorted(stream.contents.resumes)
        for number, senders in enumerate(
            launches.by_launch(streams.senders(tx, stream.id, attempt))
        )
    ]


def find(
    alert: Alert,
    last_drawn: int,
    roles: Iterable[str],
    launches_by_role: Callable[[str], Sequence[StoredLaunch]],
) -> dict[str, EarlierLaunch]:
    """The alert's launch in each role that has since lost steps up to `last_drawn`."""
    every = launches_by_role(alert.role)
    own = fired_on(alert, every)
    if own is None or not (later := every[every.index(own) + 1 :]):
        return {}
    if alert.resolution != "rollback" and (
        not _lost_steps(own, later, last_drawn) or _went_on(alert, own, later)
    ):
        return {}
    found = {alert.role: _selector(own, later)}
    for role in set(roles) - {alert.role}:
        # Roles number their attempts apart, so only the time says which launches ran together.
        every = launches_by_role(role)
        begun = [each for each in every if each.resumed_at <= own.heard_at]
        beside = next((each for each in begun if each.heard_at >= alert.fired_at), None)
        if beside := beside or (begun[-1] if begun else None):
            later = every[every.index(beside) + 1 :]
            if _lost_steps(beside, later, last_drawn):
                found[role] = _selector(beside, later)
    return found


def fired_on(alert: Alert, every: Sequence[StoredLaunch]) -> StoredLaunch | None:
    """Of the launches that share its attempt, the first that was still being heard."""
    shared = [each for each in every if each.attempt == alert.attempt]
    reached = [each for each in shared if each.resume_step <= alert.step <= each.last_step]
    if heard := [each for each in reached if each.heard_at >= alert.fired_at]:
        return heard[0]
    # A step that closes on its timeout does so after its launch was last heard.
    begun = [each for each in reached if each.resumed_at <= alert.fired_at] or reached or shared
    return begun[-1] if begun else None


def _lost_steps(launch: StoredLaunch, later: Sequence[StoredLaunch], last_drawn: int) -> bool:
    return any(each.resume_step <= min(launch.last_step, last_drawn) for each in later)


def _went_on(alert: Alert, own: StoredLaunch, later: Sequence[StoredLaunch]) -> bool:
    """An alert goes on if a run rolls back into its trouble. It is then about the current steps."""
    if alert.resolved_at is None:
        return True
    outlived = alert.resolved_at > own.heard_at and alert.resolved_at >= later[0].resumed_at
    return outlived and alert.resolution != "relaunched"


def _selector(launch: StoredLaunch, later: Sequence[StoredLaunch]) -> EarlierLaunch:
    is_shared = any(each.attempt == launch.attempt for each in later)
    resumes = [int(each.resume_step) for each in later if each.resume_step < inf]
    number = launch.number if is_shared else None
    return EarlierLaunch(launch.attempt, number, launch.last_step, min(resumes, default=None))

"""The rules for whether a run is running, silent or finished, and for the exception that ended it.

They are pure functions of each role's current senders, and of a time `silent_before`: a sender that
was last heard before it is silent.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from rlvitals_service.steps import EVAL_ROLE, Sender

Activity = Literal["running", "silent", "finished"]


class Ending(NamedTuple):
    """Whether a role or a run has ended, and how.

    Attributes:
        error: The first exception that a sender ended on. It stays if the others go on without it.
    """

    state: Activity
    error: str | None = None


def alive(senders: Sequence[Sender], silent_before: float) -> list[Sender]:
    """The senders that have neither ended nor fallen silent."""
    return [s for s in senders if not (s.closed or s.error) and s.heard_at >= silent_before]


def raised(senders: Sequence[Sender]) -> list[Sender]:
    """The senders that ended on an exception, earliest first: later ones tend to follow from it."""
    return sorted((s for s in senders if s.error), key=lambda s: (s.heard_at, s.rank))


def of_role(senders: Sequence[Sender], silent_before: float) -> Ending:
    """One rank's exception makes its role silent at once.

    The other ranks' heartbeats don't undo that, since they may be waiting for it in a collective.
    Only if they still live a whole timeout later, and have reached further steps, did they go on.
    """
    living = alive(senders, silent_before)
    if failed := raised(senders):
        last = failed[-1]
        went_on = last.heard_at < silent_before and any(
            sender.high_step > last.high_step + 2 for sender in living
        )
        return Ending("running" if went_on else "silent", failed[0].error)
    if living:
        return Ending("running")
    return Ending("finished" if all(sender.closed for sender in senders) else "silent")


def of_run(roles: Mapping[str, Sequence[Sender]], silent_before: float) -> Ending:
    """A run is running while any role is, and otherwise ended as its main role did.

    An exception in another role ends the run too, unless the main role is still running a whole
    timeout later. It is disregarded if the role is evaluation, or the main role began after it.

    Args:
        roles: Each role's current senders, with the main role first.
    """
    main, *_ = roles.values()
    ending = of_role(main, silent_before)
    relaunched_at = min(sender.began for sender in main)
    failed = raised(
        [
            sender
            for role, senders in roles.items()
            for sender in senders
            if senders is main or (role != EVAL_ROLE and sender.heard_at >= relaunched_at)
        ]
    )
    if failed:
        went_on = ending.state == "running" and failed[-1].heard_at < silent_before
        return Ending("running" if went_on else "silent", failed[0].error)
    running = any(of_role(each, silent_before).state == "running" for each in roles.values())
    return Ending("running") if running else ending

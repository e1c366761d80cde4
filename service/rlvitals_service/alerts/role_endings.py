"""Telling whether a role that is not running has ended for good, and why."""

from collections.abc import Mapping, Sequence

from rlvitals_service.alerts.liveness import SILENT_STEPS, Pace
from rlvitals_service.alerts.model import Resolution
from rlvitals_service.steps import EVAL_ROLE, Sender
from rlvitals_service.store import endings


def why_over(
    role: str, roles: Mapping[str, Sequence[Sender]], pace: Pace, now: float, timeout: float
) -> Resolution | None:
    """Why a role that is not running will send no more steps. None if it still may.

    A run that has fallen silent as a whole may only have lost its network, so it is not over.

    Args:
        roles: The current senders of each of the run's roles, with the main role first.
    """
    own = roles[role]
    is_closed = all(sender.closed for sender in own)
    run = endings.of_run(roles, now - timeout).state
    if run == "finished" and is_closed:
        return "finished"
    if run == "silent" or (role == EVAL_ROLE and run == "running"):
        return None
    heard_at = max(sender.heard_at for sender in own)
    main = next(iter(roles.values()))
    if all(s.began > heard_at and s.has_records for s in main) and now - heard_at > timeout:
        return "relaunched"  # The new launch does without this role.
    allowed = max(timeout, SILENT_STEPS * max(pace.durations, default=0.0))
    return "stopped" if is_closed or now - heard_at > allowed else None

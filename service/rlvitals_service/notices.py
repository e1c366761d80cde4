"""The warnings about launches that a reply to a push can carry."""

from collections.abc import Sequence
from urllib.parse import urlencode

from rlvitals.wire import MAX_INTEGER
from rlvitals_service.steps import ALL_SENDERS, Sender, counted_senders


def reused_name(run: str, role: str, hidden: Sequence[Sender], attempt: int) -> str | None:
    """For a launch in `attempt` that starts over. None unless the `hidden` senders had finished."""
    latest = counted_senders(hidden, ALL_SENDERS)
    if not latest or not all(sender.closed for sender in latest):
        return None
    where = {"run": run, "role": role, "attempt": latest[0].attempt}
    # A series is read by attempt, so only an export tells apart two launches that share one.
    route = f"/v1/series?{urlencode(where)}&metric=NAME"
    if latest[0].attempt == attempt:
        route = f"/v1/export?{urlencode(where)}&format=jsonl"
    return (
        f"The run {run!r} had already finished, at step {max(s.high_step for s in latest)}. This "
        "job starts it over, so the earlier steps are hidden. They are kept: read them at "
        f"{route}. To see both jobs, give each its own run name."
    )


def lost_records(run: str, sender: Sender) -> str:
    first, last = (sender.gaps or [(0, MAX_INTEGER)])[0]
    steps = f"from {first} on" if last == MAX_INTEGER else f"from {first} to {last}"
    return (
        f"Some records of rank {sender.rank} of {run!r} are not in the sidecar's database, so its "
        f"steps {steps} are partial unless they arrive. Check whether records were refused or "
        "dropped, a spool file was lost, or the database was replaced."
    )

"""A run's health, judged from its state, its ranks and its alerts."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from rlvitals_service.alerts.model import SEVERITIES, Alert
from rlvitals_service.alerts.phrases import listing
from rlvitals_service.steps import Sender
from rlvitals_service.store.runs import Run

Health = Literal["critical", "warning", "unknown", "healthy", "finished"]
HEALTHS: tuple[Health, ...] = get_args(Health)  # The worst comes first.


class Verdict(NamedTuple):
    health: Health
    reason: str


def active_alerts(run: Run, alerts: Sequence[Alert]) -> list[Alert]:
    """Those that are firing, or were when the run finished, unless it has gone on since.

    The most severe come first. Among those, an incident's likeliest cause, and then the oldest.
    """

    def is_active(alert: Alert) -> bool:
        at_finish = alert.resolution == run.state == "finished"
        return alert.state == "firing" or (at_finish and (alert.resolved_at or 0) >= run.heard_at)

    return sorted(
        filter(is_active, alerts),
        key=lambda alert: (-SEVERITIES.index(alert.severity), not alert.leads, alert.id),
    )


def standing_alerts(run: Run, alerts: Sequence[Alert]) -> list[Alert]:
    """For each active incident, its likeliest cause, even if resolved, and then its symptoms."""
    active = active_alerts(run, alerts)
    candidates = [alert for alert in alerts if alert.leads] + active
    incidents = dict.fromkeys(alert.incident for alert in active)
    found = {a.id: a for incident in incidents for a in candidates if a.incident == incident}
    return list(found.values())


def judge(run: Run, alerts: Sequence[Alert], absent: Verdict | None, is_judged: bool) -> Verdict:
    """The verdict on a run, given all of its alerts.

    Args:
        absent: What `judge_ranks` says of its main role.
        is_judged: False if the rules are well behind its steps.
    """
    if run.state == "silent" and run.error is not None:
        return Verdict("critical", f"It raised {run.error}")
    if serious := [alert for alert in active_alerts(run, alerts) if alert.severity != "info"]:
        count = f"{_alerts(len(serious))} firing."
        if all(alert.imported for alert in serious):
            count = f"The imported file ends with {_alerts(len(serious))} unresolved."
        elif run.state == "finished" and all(alert.state != "firing" for alert in serious):
            count = f"It finished with {count}"
        return Verdict("critical" if serious[0].severity == "critical" else "warning", count)
    if run.state == "silent":
        return Verdict("unknown", "It stopped reporting without closing.")
    if absent:
        return absent
    if not is_judged:
        return Verdict("unknown", "The rules have yet to judge its latest steps.")
    resolved = sum(alert.state == "resolved" for alert in alerts)
    reason = "No warning is firing." + (f" {_alerts(resolved)} resolved." if resolved else "")
    if run.state == "finished":
        return Verdict("finished", reason)
    if run.step is None:
        return Verdict("unknown", "No step has arrived yet.")
    return Verdict("healthy", reason)


def judge_ranks(role: str, senders: Sequence[Sender], silent_before: float) -> Verdict | None:
    """Which ranks of a running run are absent. Without heartbeats, no alert would say so."""
    lost = [s.rank for s in senders if not s.closed and (s.error or s.heard_at < silent_before)]
    if len(lost) == len(senders):
        return Verdict("warning", f"The role {role!r} stopped reporting, while another goes on.")
    if lost:
        who = listing("Rank", [str(rank) for rank in sorted(lost)])
        return Verdict("warning", f"{who} stopped reporting, while the run goes on.")
    if len(senders) < (size := senders[0].world_size):
        return Verdict("unknown", f"Only {len(senders)} of its {size} ranks reported so far.")
    return None


def _alerts(count: int) -> str:
    return "1 alert" if count == 1 else f"{count:,} alerts"

"""What `/v1/runs` says of one run."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from rlvitals_service.alerts import imported
from rlvitals_service.overview import latest, verdict
from rlvitals_service.overview.latest import LatestValue
from rlvitals_service.store import configs, log, runs, streams
from rlvitals_service.store.database import Transaction

RULES = log.Follower("alerts")
_RULES_LAG_SECONDS = 5.0  # The rules are always a moment behind a busy run.


class StandingAlert(msgspec.Struct):
    """The alert that best explains a run's health. `others` counts those that stand with it."""

    id: int
    message: str
    others: int


class RunSummary(runs.Run, kw_only=True):
    """A run, with the verdict on it.

    Attributes:
        health_reason: A sentence on why.
        imported: Whether all of its roles last got history from a file.
        firing: How many of its alerts are firing, apart from imported ones.
        acknowledged: Whether some are, and all of those have been acknowledged.
        standing: The ids of the alerts behind its health, each incident's likeliest cause first.
        config: That of its latest launch, with dotted keys.
        latest: By column.
    """

    health: verdict.Health
    health_reason: str
    imported: bool
    firing: int
    acknowledged: bool
    alert: StandingAlert | None
    standing: list[int]
    config: dict[str, Any]
    tags: list[str]
    latest: dict[str, LatestValue]


def summarise(
    tx: Transaction, run_streams: Sequence[streams.Stream], silent_before: float
) -> RunSummary:
    """One run, given all of its streams."""
    [run] = runs.describe(tx, run_streams, silent_before)
    alerts = imported.load_marked(tx, run.run)
    main, absent = run.roles[0], None
    if run.state == "running" and main.ranks < main.world_size:
        senders = runs.senders_by_role(tx, run_streams, silent_before)[main.role]
        absent = verdict.judge_ranks(main.role, senders, silent_before)
    health, reason = verdict.judge(run, alerts, absent, _is_judged(tx, run_streams))
    firing = [alert for alert in alerts if alert.state == "firing" and not alert.imported]
    standing = verdict.standing_alerts(run, alerts)
    # A cause that has passed would not say what is wrong now.
    active = verdict.active_alerts(run, alerts)
    current = (alert for alert in standing if alert in active)
    recorded = configs.latest(tx, run.run)
    return RunSummary(
        **msgspec.structs.asdict(run),
        health=health,
        health_reason=reason,
        imported=all(stream.contents.imported for stream in run_streams),
        firing=len(firing),
        acknowledged=bool(firing) and all(alert.acknowledged for alert in firing),
        alert=next((StandingAlert(a.id, a.message, len(standing) - 1) for a in current), None),
        standing=[alert.id for alert in standing],
        config=recorded.config if recorded else {},
        tags=recorded.tags if recorded else [],
        latest=latest.read(tx, run_streams),
    )


def _is_judged(tx: Transaction, run_streams: Sequence[streams.Stream]) -> bool:
    stream_ids = [each.id for each in run_streams]
    oldest = next(log.scan_streams(tx, stream_ids, RULES.position(tx), 1), None)
    return oldest is None or oldest.at > time.time() - _RULES_LAG_SECONDS

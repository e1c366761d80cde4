"""Running the rules over a stored run, without storing anything or notifying anyone."""

import math
from collections import defaultdict
from itertools import count

import msgspec

from rlvitals_service.alerts import feed
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.alerts.coverage import coverage
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.pipeline import AlertPipeline, RunState
from rlvitals_service.alerts.rules.diagnosed import MISMATCH
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Transaction


class Backtest(msgspec.Struct):
    """What the rules would have raised. `incidents` counts those that would have notified.

    The rules on silence and stalling are left out, because heartbeats are not kept. `watched`
    and `unwatched` are those of `Coverage`.
    """

    run: str
    steps: int
    incidents: int
    alerts: list[Alert]
    watched: dict[str, list[str]]
    unwatched: dict[str, list[str]]


def replay(tx: Transaction, run: str, config: AlertConfig) -> Backtest:
    rules = config.rules_for(run)
    pipeline = AlertPipeline(RunState(), rules)
    metrics: defaultdict[str, set[str]] = defaultdict(set)
    sampled: set[str] = set()
    steps, now = 0, min((stream.heard_at for stream in streams.of_run(tx, run)), default=0.0)
    for entry in feed.of_run(tx, run):
        if isinstance(entry, log.Change):
            pipeline.process(tx, entry)
            metrics[entry.role].update(entry.summaries())
            steps, now = steps + (entry.kind is log.Kind.CLOSED), entry.at
        else:  # The time of a sample's arrival is not kept.
            pipeline.take_rollouts(tx, entry, now)
            sampled.add(entry.role)
    lifecycle = pipeline.lifecycle
    lifecycle.settle(math.inf)  # A notification may still be waiting for rollouts.
    lifecycle.assign_ids(count(1).__next__)
    incidents = len({each.incident for each in lifecycle.notifications})
    for alert in lifecycle.raised:  # A backtest is asked how bad the run got, not how it ended.
        alert.severity = alert.highest_severity
    found = coverage(metrics, rules)
    for role in sorted(sampled) if MISMATCH.name in rules else ():
        found.watched.setdefault(role, []).append("rollouts")
    return Backtest(run, steps, incidents, lifecycle.raised, found.watched, found.unwatched)

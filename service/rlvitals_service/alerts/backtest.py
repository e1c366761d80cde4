"""Running the rules over a stored run, without storing anything or notifying anyone."""

from itertools import count

import msgspec

from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.pipeline import AlertPipeline, RunState
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Transaction

_CHANGES_PER_READ = 500


class Backtest(msgspec.Struct):
    """What the rules would have raised. `incidents` counts those that would have notified.

    The rules on silence and stalling are left out, because heartbeats are not kept.
    """

    run: str
    steps: int
    incidents: int
    alerts: list[Alert]


def replay(tx: Transaction, run: str, config: AlertConfig) -> Backtest:
    ids = [stream.id for stream in streams.of_run(tx, run)]
    pipeline = AlertPipeline(RunState(), config.rules_for(run))
    position = steps = 0
    while changes := log.read_streams(tx, ids, position, _CHANGES_PER_READ):
        for change in changes:
            pipeline.process(tx, change)
            steps += change.kind is log.Kind.CLOSED
        position = changes[-1].id
    lifecycle = pipeline.lifecycle
    lifecycle.assign_ids(count(1).__next__)
    incidents = len({each.incident for each in lifecycle.notifications})
    for alert in lifecycle.raised:  # A backtest is asked how bad the run got, not how it ended.
        alert.severity = alert.highest_severity
    return Backtest(run, steps, incidents, lifecycle.raised)

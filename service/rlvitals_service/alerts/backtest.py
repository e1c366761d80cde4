"""Running the rules over a stored run, without storing anything or notifying anyone."""

from itertools import count

import msgspec

from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.monitor import Monitor, RunState
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Transaction

_BATCH = 500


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
    monitor = Monitor(tx, RunState(), config.rules_for(run), count(1).__next__)
    position = steps = 0
    while changes := log.read_streams(tx, ids, position, _BATCH):
        for change in changes:
            monitor.follow(change)
            steps += change.kind is log.Kind.CLOSED
        position = changes[-1].id
    incidents = len({each.incident for each in monitor.notifications})
    return Backtest(run, steps, incidents, list(monitor.changed.values()))

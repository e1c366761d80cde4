"""Whether each run is running, silent or finished, and the exception that ended it."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from rlvitals_service.store import runs, streams
from rlvitals_service.store.database import Database
from rlvitals_service.store.endings import Activity


class EndingCollector(Collector):
    """Exposes each run that was heard from in the last `stale_after` seconds.

    `silent_before` gives the time since which a sender must have been heard to count as running.
    """

    def __init__(
        self, database: Database, stale_after: float, silent_before: Callable[[], float]
    ) -> None:
        self._database = database
        self._stale_after = stale_after
        self._silent_before = silent_before

    def collect(self) -> Iterator[Metric]:
        silent_before = self._silent_before()
        with self._database.read() as tx:
            endings = {
                run: runs.ending(tx, streams.of_run(tx, run), silent_before)
                for run in streams.runs_heard_since(tx, time.time() - self._stale_after)
            }
        states = GaugeMetricFamily(
            "rlvitals_run_state", "1 for the run's state, 0 for others.", labels=["run", "state"]
        )
        errors = InfoMetricFamily(
            "rlvitals_run_error", "The exception that ended one of its processes.", labels=["run"]
        )
        for run, ending in endings.items():
            for state in get_args(Activity):
                states.add_metric([run, state], state == ending.state)
            if ending.error:
                errors.add_metric([run], {"error": ending.error})
        yield from (states, errors)

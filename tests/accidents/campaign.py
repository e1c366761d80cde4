"""Put simulated jobs through seeded accidents, and check the store and the alerts by the truth.

python -m tests.accidents.campaign --sequences 2000 [--first-seed 0] [--postgres]
"""

import argparse
import contextlib
import itertools
import json
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from rlvitals_service.alerts import storage
from rlvitals_service.store import runs, streams
from tests.accidents.job import Job
from tests.support.alerts import Watched
from tests.support.postgres import Postgres
from tests.support.store import Store

_TWO_DAYS = 2 * 86_400


class NeverAbsent:
    """The `ListeningClock` of a sidecar that is always up."""

    def can_judge_silence(self, _timeout):
        return True


class Monitor:
    """The store and the alerts, on a simulated clock."""

    def __init__(self, store):
        self.store, self.watched, self._names = store, Watched(store), itertools.count()
        self.watched.start(NeverAbsent())
        self.timeout = self.watched.settings.step_timeout
        self.run, store.now = None, 1_800_000_000.0

    @property
    def now(self):
        return self.store.now

    def replace_database(self):
        """A new name for the run: to its senders, that is the same as an empty database."""
        self.run = f"run-{next(self._names)}"

    def wait(self, seconds):
        self.store.now += seconds

    def commit(self, pushes):
        for reply in self.store.commit(*(push | {"run": self.run} for push in pushes)):
            assert not isinstance(reply, Exception), reply

    def points(self):
        return self.store.points("a", run=self.run) if self._streams() else []

    def describe(self):
        with self.store.database.read() as tx:
            return runs.describe(tx, streams.of_run(tx, self.run), self.now - self.timeout)[0]

    def alerts(self):
        """Do the work of the sidecar's background threads, and return the run's alerts."""
        self.store.wait(0, self.timeout)
        with mock.patch("time.time", lambda: self.now):
            while self.watched.alerter.turn():
                pass
            self.watched.alerter.check_liveness()
        with self.store.database.read() as tx:
            return storage.load(tx, run=self.run)

    def _streams(self):
        with self.store.database.read() as tx:
            return streams.of_run(tx, self.run)


def run_sequences(store, seeds):
    """Return the story of each sequence that failed, and how often each accident happened."""
    monitor, failures, met = Monitor(store), {}, Counter()
    for seed in seeds:
        monitor.wait(_TWO_DAYS)  # The liveness rules then pass over the earlier runs.
        monitor.replace_database()
        job = Job(monitor, seed)
        try:
            job.run()
        except AssertionError as error:
            failures[seed] = [*job.story, f"step {job.step}: FAILED: {error}"]
        met.update(job.met)
    return failures, met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # Each alert would be logged.
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = Postgres().start() if args.postgres else None
        if postgres:
            stack.callback(postgres.remove)
        store = Store(folder, postgres and postgres.new_database())
        stack.callback(store.database.close)
        seeds = range(args.first_seed, args.first_seed + args.sequences)
        failures, met = run_sequences(store, seeds)
    print(json.dumps({"failures": failures, "events": dict(met.most_common())}, indent=1))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

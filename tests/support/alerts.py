"""The alert engine on a store, with the notifications that it would send."""

import random

from rlvitals_service.alerts import storage
from rlvitals_service.alerts.runner import Alerter
from rlvitals_service.clock import ListeningClock
from rlvitals_service.settings import Settings


class Watched:
    def __init__(self, store, **settings):
        self.store, self.notifications, self.step = store, [], 0
        self.settings = Settings(**settings)
        self.rng = random.Random(0)
        self.start()

    def start(self, clock=None):
        self.clock = clock or ListeningClock()
        enqueue = lambda tx, notification: self.notifications.append(notification)  # noqa: E731
        config, timeout = self.settings.alerts, self.settings.step_timeout
        self.alerter = Alerter(self.store.database, config, timeout, self.clock, enqueue)

    def steps(self, count, stats, ranks=1, **fields):
        """Push steps. `stats` is called with the rank, for each rank and step."""
        for rank in range(ranks):
            records = [
                {"step": step, "last": True, "stats": stats(rank)}
                for step in range(self.step, self.step + count)
            ]
            self.store.push(*records, rank=rank, world_size=ranks, **fields)
        self.step += count

    def around(self, count, **levels):
        """Push steps of bare numbers, each within about 10% of its level."""
        self.steps(count, lambda _: {k: v * self.rng.gauss(1, 0.05) for k, v in levels.items()})

    def masked(self, rate, sequences=128):
        """One rank's statistics when each sequence is rejected with this chance."""
        lengths = [self.rng.randint(50, 900) for _ in range(sequences)]
        lost = [length for length in lengths if self.rng.random() < rate]
        return {
            "rejection_fraction": {"sum": sum(lost), "count": sum(lengths)},
            "seq_rejection_fraction": {"sum": len(lost), "count": sequences},
        }

    def alerts(self):
        while self.alerter.turn():
            pass
        with self.store.database.read() as tx:
            return storage.load(tx)

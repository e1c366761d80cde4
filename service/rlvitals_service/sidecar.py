"""The parts of a running sidecar, wired together."""

from functools import partial

from rlvitals_service import worker
from rlvitals_service.alerts.alerter import Alerter
from rlvitals_service.alerts.delivery import kinds, outbox
from rlvitals_service.clock import Watch
from rlvitals_service.exporters.wandb import WandbExporter
from rlvitals_service.settings import Settings
from rlvitals_service.store import blocks, deleting, timeouts
from rlvitals_service.store.database import Database
from rlvitals_service.store.writer import Writer
from rlvitals_service.worker import Status, Worker

_FINISH_SECONDS = 20.0


class Sidecar:
    """Opens the database. As a context manager, it runs the background workers."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        url = settings.database_url and settings.database_url.get_secret_value()
        self.database = Database(settings.data_dir, url or None)
        self.writer = Writer(self.database)
        self.watch = Watch()
        wandb = WandbExporter(self.database, settings) if settings.wandb_project else None
        self.receivers = kinds.build(settings, wandb.alert if wandb else None)
        self.couriers = [outbox.Courier(self.database, each) for each in self.receivers]
        enqueue = partial(outbox.enqueue, self.receivers)
        self.alerter = Alerter(self.database, settings, self.watch, enqueue)
        self.workers = [
            Worker("timeouts", self._expire, interval=0.2),
            Worker("packing", lambda: blocks.pack(self.database), interval=0.5),
            Worker("purging", lambda: deleting.purge(self.database), interval=1.0),
            Worker("alerts", self.alerter.turn, interval=0.1),
            Worker("liveness", self.alerter.check_liveness, min(5, settings.step_timeout / 4)),
        ]
        self.statuses: dict[str, Status] = {}
        """What `/healthz` and `/metrics` show of the background work."""
        for courier in self.couriers:
            name = courier.receiver.name
            self.statuses[f"receiver:{name}"] = courier
            self.workers.append(Worker(f"outbox:{name}", courier.turn, interval=0.2))
        if wandb:
            self.statuses["wandb_runs"] = wandb
            self.workers.append(Worker("wandb", wandb.turn, interval=0.5, finish=wandb.finish))
        self.statuses |= {each.name: each for each in self.workers}

    def __enter__(self) -> "Sidecar":
        for each in self.workers:
            each.start()
        return self

    def __exit__(self, *_error: object) -> None:
        worker.stop(self.workers, _FINISH_SECONDS)
        self.database.close()

    def _expire(self) -> bool:
        self.watch.tick(listening=self.writer.error is None)
        self.writer.probe()
        timeout = self.settings.step_timeout
        now = self.watch.listened_for(timeout)
        return now is not None and timeouts.expire(self.database, now, timeout)

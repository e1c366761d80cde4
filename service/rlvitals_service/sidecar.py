"""The parts of a running sidecar, wired together."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rlvitals_service import worker
from rlvitals_service.alerts import storage
from rlvitals_service.alerts.model import SEVERITIES
from rlvitals_service.alerts.replies import alerts_of_senders
from rlvitals_service.alerts.runner import Alerter
from rlvitals_service.clock import ListeningClock
from rlvitals_service.errors import UnavailableError
from rlvitals_service.exporters.wandb.exporter import WandbExporter
from rlvitals_service.notify import outbox, receivers
from rlvitals_service.overview.index import RunIndex
from rlvitals_service.settings import Settings
from rlvitals_service.store import blocks, compaction, lease, timeouts
from rlvitals_service.store.attachments.saving import RolloutSaver
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.store.space import DiskSpace
from rlvitals_service.store.writer import Writer
from rlvitals_service.worker import Status, Throttle, Worker

_FINISH_SECONDS = 20.0
_CATCH_UP_SECONDS = 1.0
_LISTENED_UNTIL = "listened_until"  # A counter, in whole Unix seconds. See `ListeningClock`.


class Sidecar:
    """Opens the database. As a context manager, it runs the background workers."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        url = settings.database_url and settings.database_url.get_secret_value()
        self.database = Database(settings.data_dir, url or None)
        self.writer = Writer(self.database, settings.alerts.watched_metrics(), alerts_of_senders)
        budget = round(settings.rollout_budget_mb * 1e6)
        self.rollouts = RolloutSaver(self.database, budget, _alert_steps)
        self.space = DiskSpace(self.database)
        with self.database.read() as tx:
            self.watch = ListeningClock(tx.counter(_LISTENED_UNTIL) or None)
        self.lease = lease.Lease(self.database)
        self.waiting_reads: set[object] = set()
        throttle = partial(Throttle, lambda: self.writer.is_busy or bool(self.waiting_reads))
        wandb = None
        if settings.wandb_project:
            wandb = WandbExporter(
                self.database,
                settings.wandb_project,
                settings.data_dir,
                settings.stale_after,
                throttle(),
                self.silent_before,
            )
        self.receivers = receivers.build(
            settings.all_receivers, settings.link_base, wandb.alert if wandb else None
        )
        self.couriers = [outbox.Courier(self.database, each) for each in self.receivers]
        enqueue = partial(outbox.enqueue, self.receivers)
        self.alerter = Alerter(
            self.database, settings.alerts, settings.step_timeout, self.watch, enqueue, throttle()
        )
        self.run_index = RunIndex(self.database, self.silent_before)
        compact = partial(compaction.compact, self.database, settings.keep_rank_steps)
        liveness_interval = min(5, settings.step_timeout / 4)
        self.liveness = Worker("liveness", self._as_leader(self._check_liveness), liveness_interval)
        """Wake it when a sender ends on an exception, so that the alert comes at once."""
        background = partial(Worker, throttle=throttle())
        self.workers = [
            Worker("timeouts", self._expire, interval=0.2),
            background("packing", lambda: blocks.pack(self.database), interval=0.5),
            Worker("lease", self.lease.renew, lease.RENEW_SECONDS),
            background("compaction", compact, interval=1.0),
            background("purging", self.space.turn, interval=1.0),
            background("indexing", self.run_index.turn, interval=30.0),
            self.alerter.worker,
            self.liveness,
            Worker("clock", self._save_clock, max(1, liveness_interval)),
        ]
        self.statuses: dict[str, Status] = {}
        """What `/healthz` and `/metrics` show of the background work."""
        for courier in self.couriers:
            name = courier.receiver.name
            self.statuses[f"receiver:{name}"] = courier
            self.workers.append(
                Worker(f"outbox:{name}", self._as_leader(courier.turn), interval=0.2)
            )
        if wandb:
            self.statuses["wandb_runs"] = wandb
            turn = self._as_leader(wandb.turn, otherwise=wandb.hand_over)
            finish = self._as_leader(wandb.finish, otherwise=wandb.hand_over)
            self.workers.append(background("wandb", turn, interval=0.5, finish=finish))
        self.statuses |= {each.name: each for each in self.workers}

    def __enter__(self) -> "Sidecar":
        for each in self.workers:
            each.start()
        return self

    def __exit__(self, *_error: object) -> None:
        # The lease is renewed for as long as the exports take to finish.
        worker.stop([each for each in self.workers if each.name != "lease"], _FINISH_SECONDS)
        worker.stop(self.workers, lease.RENEW_SECONDS)
        with suppress(UnavailableError):
            self.lease.release()
        self.space.close()
        self.database.close()

    def silent_before(self) -> float:
        """A sender last heard before this is silent. The sidecar's own absence doesn't count."""
        timeout = self.settings.step_timeout
        return self.watch.listened_until(timeout) - timeout

    def _as_leader(
        self, work: Callable[[], object], otherwise: Callable[[], object] = bool
    ) -> Callable[[], bool]:
        return lambda: bool((work if self.lease.is_held else otherwise)())

    def _check_liveness(self) -> None:
        self.alerter.catch_up(_CATCH_UP_SECONDS)  # A run with steps to be judged is passed over.
        self.alerter.check_liveness()

    def _save_clock(self) -> bool:
        """Let the next sidecar tell who was silent already from who found nobody listening."""
        until = self.watch.listened_until(self.settings.step_timeout)
        if not self.database.full:  # What room there is belongs to a deletion.
            with self.database.write() as tx:
                tx.set_counter(_LISTENED_UNTIL, int(until))
        return False

    def _expire(self) -> bool:
        self.watch.tick(listening=self.writer.error is None)
        self.writer.probe()
        timeout = self.settings.step_timeout
        now = self.watch.listened_for(timeout)
        return now is not None and timeouts.expire(self.database, now, timeout)


def _alert_steps(tx: Transaction, run: str) -> list[int]:
    """Where a run's alerts fired and began: the most severe first, and among those the newest."""
    alerts = sorted(storage.load(tx, run), key=lambda a: (SEVERITIES.index(a.severity), a.id))
    return [step for alert in reversed(alerts) for step in (alert.step, alert.first_step)]

"""Follows the log of closed steps, and raises an alert when the mask rate spikes."""

import logging
import math
from statistics import median

import msgspec

from rlvitals_service.alerts import model
from rlvitals_service.store import log
from rlvitals_service.store.database import Database, Transaction

_METRIC = "rejection_fraction"
_BATCH, _WINDOW, _WARM_UP = 128, 50, 5
_DEVIATIONS, _LEAST_NOISE = 6.0, 0.02

logger = logging.getLogger(__name__)


class _History(msgspec.Struct):
    healthy: list[tuple[int, float]] = []
    firing: model.Alert | None = None


def is_spike(rate: float, usual: list[float]) -> bool:
    """Compare arcsine roots, on which a fraction's noise hardly depends on its level."""
    now, *before = (math.asin(math.sqrt(min(1.0, max(0.0, each)))) for each in (rate, *usual))
    centre = median(before)
    noise = max(_LEAST_NOISE, 1.4826 * median(abs(each - centre) for each in before))
    return now - centre > _DEVIATIONS * noise


class Alerter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._follower = log.Follower("alerts")

    def catch_up(self) -> None:
        """Let a reader see the alerts of the steps that it has just pushed."""
        self.turn()

    def turn(self) -> bool:
        with self._database.read() as tx:
            if log.head(tx) <= self._follower.position(tx):
                return False
        with self._database.write() as tx:
            for change in log.read(tx, self._follower.position(tx), _BATCH):
                history = self._follower.load(tx, change.run, change.role, _History) or _History()
                self._follow(tx, change, history)
                self._follower.save(tx, change.run, change.role, history)
                self._follower.advance(tx, change.id)
        return True

    def _follow(self, tx: Transaction, change: log.Change, history: _History) -> None:
        if change.kind is log.Kind.ROLLBACK:
            history.healthy = [each for each in history.healthy if each[0] < change.step]
            if history.firing and history.firing.step >= change.step:
                self._resolve(tx, history)
        summary = change.summaries().get(_METRIC)
        if change.kind is not log.Kind.CLOSED or summary is None or summary.mean is None:
            return
        rate, usual = summary.mean, [rate for _, rate in history.healthy]
        if len(usual) < _WARM_UP or not is_spike(rate, usual):
            history.healthy = [*history.healthy, (change.step, rate)][-_WINDOW:]
            self._resolve(tx, history)
        elif history.firing is None:
            message = f"Mask rate {rate:.1%} at step {change.step}, usually {median(usual):.1%}."
            where = (change.run, change.role, change.attempt)
            what = (change.step, rate, median(usual))
            history.firing = model.Alert(
                tx.new_id(),
                *where,
                "mask_rate",
                _METRIC,
                "warning",
                "firing",
                what[0],
                what[1],
                what[2],
                message,
            )
            model.save(tx, history.firing)
            logger.warning("Alert on %r (%s): %s", change.run, _METRIC, message)

    def _resolve(self, tx: Transaction, history: _History) -> None:
        if alert := history.firing:
            alert.state, history.firing = "resolved", None
            model.save(tx, alert)
            logger.info("Resolved on %r: %s", alert.run, alert.message)

"""Alertmanager's v2 API, which takes a state to be repeated rather than a message."""

import time
from datetime import datetime, timezone
from typing import Any

import msgspec

from rlvitals_service.alerts import storage
from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.config import AlertmanagerConfig
from rlvitals_service.notify.endpoint import Endpoint
from rlvitals_service.notify.receiver import Receiver, details, headline
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction

_AFTER_END_SECONDS = 300.0
_GONE_SECONDS = 86_400.0


class Standing(msgspec.Struct):
    """An incident that Alertmanager knows of.

    Attributes:
        first: The notification that gives the labels. They are its identity, so they never change.
        delivered_at: When Alertmanager first had it.
    """

    first: Notification
    delivered_at: float
    ends_at: float | None = None


class Alertmanager(Receiver):
    def __init__(self, config: AlertmanagerConfig, public_url: str) -> None:
        super().__init__(config, public_url)
        self._config = config
        self._endpoint = Endpoint(config, "/api/v2/alerts")
        self._memory = log.Follower(f"alertmanager:{self.name}")
        self._refresh_at = 0.0

    def send(self, notification: Notification) -> None:
        now = time.time()
        self._post([Standing(notification, now, now + self._config.hold_seconds)])

    def deliver(self, notification: Notification, database: Database) -> None:
        with database.read() as tx:
            standing = self._standing(notification, tx)
        self._post([standing])

    def remember(self, notification: Notification, tx: Transaction) -> None:
        standing = self._standing(notification, tx)
        self._memory.save(tx, notification.run, str(notification.incident), standing)

    def refresh(self, database: Database) -> bool:
        if time.monotonic() < self._refresh_at:
            return False
        self._refresh_at = time.monotonic() + self._config.resend_seconds
        now = time.time()
        with database.read() as tx:
            known = self._memory.load_all(tx, Standing)
            loud = _loud_incidents(tx, now) if known else set()
        due = [s for s in known.values() if s.ends_at or s.first.incident in loud]
        if due:
            self._post(due)
        over = [k for k, s in known.items() if s.ends_at and s.ends_at + _AFTER_END_SECONDS < now]
        if over:
            with database.write() as tx:
                for run, key in over:
                    self._memory.forget(tx, run, key)
        return bool(due)

    def _standing(self, notification: Notification, tx: Transaction) -> Standing:
        known = self._memory.load(tx, notification.run, str(notification.incident), Standing)
        standing = known or Standing(notification, time.time())
        if notification.state == "resolved":
            # An alert that ends before its group is flushed notifies nobody.
            held_until = standing.delivered_at + self._config.hold_seconds
            standing.ends_at = max(notification.at, standing.first.at, held_until)
        return standing

    def _post(self, standings: list[Standing]) -> None:
        self._endpoint.post([self._alert(each) for each in standings])

    def _alert(self, standing: Standing) -> dict[str, Any]:
        first, lead = standing.first, standing.first.alerts[0]
        labels = {"alertname": lead.rule, "run": lead.run, "role": lead.role, "metric": lead.metric}
        labels |= {"severity": first.severity, "incident": str(first.incident)}
        notes = {"summary": headline(first), "description": details(first), "step": lead.step}
        notes |= {"value": lead.value, "baseline": lead.baseline, "link": self.link(first)}
        alert = {
            "labels": labels | {"service": "rlvitals"},
            "annotations": {name: str(note) for name, note in notes.items() if note is not None},
            "generatorURL": self.link(first),
            "startsAt": _time(first.at),
        }
        # While it fires it has no end, because Alertmanager won't bring a future one forward.
        return alert | ({"endsAt": _time(standing.ends_at)} if standing.ends_at else {})


def _loud_incidents(tx: Transaction, now: float) -> set[int]:
    """Those with a firing alert that is not muted, on a run that is not long gone."""
    live = {stream.run for stream in streams.heard_since(tx, now - _GONE_SECONDS)}
    return {
        alert.incident
        for alert in storage.firing(tx)
        if alert.run in live and alert.severity != "info" and not alert.is_muted(now)
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")

"""Alertmanager's v2 API. It forgets an alert that is not repeated, so this receiver keeps state."""

import time
from datetime import datetime, timezone
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.endpoint import Endpoint, HttpReceiverConfig
from rlvitals_service.notify.message import cause_of, details, headline
from rlvitals_service.notify.receiver import IncidentStore, Receiver, ReceiverContext

_RESEND_RESOLVED_SECONDS = 300.0  # How long an incident is still repeated after its end.


class AlertmanagerConfig(HttpReceiverConfig):
    """A `[[receivers]]` table of the type `alertmanager`.

    Attributes:
        hold_seconds: The least time that an incident fires in Alertmanager, where one that ends
            before its group is flushed notifies nobody. The default outlasts Alertmanager's
            default `group_interval` of 5 minutes.
        resend_seconds: How often the incidents are repeated.
    """

    type: Literal["alertmanager"] = "alertmanager"
    hold_seconds: Annotated[float, Field(ge=0, le=86_400)] = 360.0
    resend_seconds: Annotated[float, Field(gt=0)] = 60.0

    def build(self, context: ReceiverContext) -> Receiver:
        return AlertmanagerReceiver(self, context)


class PostedIncident(msgspec.Struct):
    """An incident that Alertmanager knows of. It is stored, by these field names.

    Attributes:
        first: The notification that gave the labels. Alertmanager identifies an alert by its
            labels, and tells people only of a new one. So a later firing notification ends this
            alert, and begins another.
        delivered_at: When Alertmanager first had it.
        ends_at: When Alertmanager should resolve it. None while it fires.
    """

    first: Notification
    delivered_at: float
    ends_at: float | None = None


class AlertmanagerReceiver(Receiver):
    def __init__(self, config: AlertmanagerConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        self._config = config
        self._endpoint = Endpoint(config, "/api/v2/alerts")
        self._resend_at = 0.0

    def send(self, notification: Notification) -> None:
        now = time.time()
        self._post([PostedIncident(notification, now, now + self._config.hold_seconds)])

    def deliver(self, notification: Notification, store: IncidentStore) -> PostedIncident:
        known = store.load(notification, PostedIncident)
        if known and notification.state == "resolved":
            incident, superseded = known, []
        else:
            incident = PostedIncident(notification, time.time())
            superseded = [known] if known and not known.ends_at else []
        for each in superseded:
            each.ends_at = max(time.time(), each.first.at)
        if notification.state == "resolved":
            held_until = incident.delivered_at + self._config.hold_seconds
            incident.ends_at = max(notification.at, incident.first.at, held_until)
        self._post([*superseded, incident])
        if incident is not known:
            incident.delivered_at = time.time()  # A slow post must not shorten the hold.
        return incident

    def resend(self, store: IncidentStore) -> bool:
        if time.monotonic() < self._resend_at:
            return False
        self._resend_at = time.monotonic() + self._config.resend_seconds
        known = store.load_all(PostedIncident)
        # A muted or abandoned incident is left out, so that it times out in Alertmanager.
        active = store.active_incidents() if known else set()
        due = [each for each in known if each.ends_at or each.first.incident in active]
        if due:
            self._post(due)
        cutoff = time.time() - _RESEND_RESOLVED_SECONDS
        if expired := [each.first for each in known if each.ends_at and each.ends_at < cutoff]:
            store.forget(expired)
        return bool(due)

    def _post(self, incidents: list[PostedIncident]) -> None:
        self._endpoint.post([self._as_alert(each) for each in incidents])

    def _as_alert(self, incident: PostedIncident) -> dict[str, Any]:
        first, lead = incident.first, incident.first.alerts[0]
        labels = {"alertname": lead.rule, "run": lead.run, "role": lead.role, "metric": lead.metric}
        labels |= {"severity": first.severity, "incident": str(first.incident)}
        if first.sequence:
            labels["sequence"] = str(first.sequence)
        notes = {"summary": headline(first), "description": details(first), "step": lead.step}
        notes |= {"value": lead.value, "baseline": lead.baseline, "link": self.link(first)}
        notes["cause"] = cause_of(first)
        alert = {
            "labels": labels | {"service": "rlvitals"},
            "annotations": {name: str(note) for name, note in notes.items() if note is not None},
            "generatorURL": self.link(first),
            "startsAt": _rfc3339(first.at),
        }
        # A firing alert has no `endsAt`, because Alertmanager won't move a future end earlier.
        return alert | ({"endsAt": _rfc3339(incident.ends_at)} if incident.ends_at else {})


def _rfc3339(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, timezone.utc).isoformat(timespec="milliseconds")

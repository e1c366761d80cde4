"""A JSON webhook."""

import hashlib
from typing import Literal

import msgspec

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.endpoint import Endpoint, HttpReceiverConfig
from rlvitals_service.notify.message import cause_of, details, headline
from rlvitals_service.notify.receiver import Receiver, ReceiverContext


class WebhookConfig(HttpReceiverConfig):
    type: Literal["webhook"] = "webhook"

    def build(self, context: ReceiverContext) -> Receiver:
        return WebhookReceiver(self, context)


class WebhookReceiver(Receiver):
    def __init__(self, config: WebhookConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        self._endpoint = Endpoint(config)

    def send(self, notification: Notification) -> None:
        # A retry has the same id, so that the other end can drop it.
        # The time tells apart the incidents of two sidecars, which both count from one.
        identity = (notification.run, notification.incident, notification.state, notification.at)
        summary = {
            "id": hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:32],
            "title": headline(notification),
            "text": details(notification),
            "cause": cause_of(notification),
            "link": self.link(notification),
        }
        self._endpoint.post(summary | msgspec.structs.asdict(notification))

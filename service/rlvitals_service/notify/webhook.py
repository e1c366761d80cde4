"""A JSON webhook."""

import hashlib

import msgspec

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.config import WebhookConfig
from rlvitals_service.notify.endpoint import Endpoint
from rlvitals_service.notify.receiver import Receiver, details, headline


class Webhook(Receiver):
    def __init__(self, config: WebhookConfig, public_url: str) -> None:
        super().__init__(config, public_url)
        self._endpoint = Endpoint(config)

    def send(self, notification: Notification) -> None:
        # The time tells apart the incidents of two sidecars, which both count from one.
        identity = (notification.run, notification.incident, notification.state, notification.at)
        about = {
            "id": hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:32],
            "title": headline(notification),
            "text": details(notification),
            "link": self.link(notification),
        }
        self._endpoint.post(about | msgspec.structs.asdict(notification))

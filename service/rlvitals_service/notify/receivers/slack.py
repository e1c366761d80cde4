"""Slack's incoming webhooks."""

import html
import threading
import time
from typing import Literal

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.endpoint import Endpoint, HttpReceiverConfig
from rlvitals_service.notify.message import details, headline
from rlvitals_service.notify.receiver import Receiver, ReceiverContext

_GAP_SECONDS = 1.0  # Slack's rate limit is one message a second.


class SlackConfig(HttpReceiverConfig):
    type: Literal["slack"] = "slack"

    def build(self, context: ReceiverContext) -> Receiver:
        return SlackReceiver(self, context)


class SlackReceiver(Receiver):
    def __init__(self, config: SlackConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        self._endpoint = Endpoint(config)
        self._lock = threading.Lock()  # `rlvitals alerts test` sends from another thread.
        self._next_post_at = 0.0

    def send(self, notification: Notification) -> None:
        # Unescaped, a run named <!channel> would ping everyone.
        title, text, link = (
            html.escape(render(notification), quote=False)
            for render in (headline, details, self.link)
        )
        with self._lock:
            time.sleep(max(0.0, self._next_post_at - time.monotonic()))
            try:
                self._endpoint.post({"text": f"*{title}*\n{text}\n<{link}|Open the run>"})
            finally:
                self._next_post_at = time.monotonic() + _GAP_SECONDS

"""Slack's incoming webhooks."""

import html
import threading
import time

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.config import SlackConfig
from rlvitals_service.notify.endpoint import Endpoint
from rlvitals_service.notify.receiver import Receiver, details, headline

_GAP_SECONDS = 1.0


class Slack(Receiver):
    def __init__(self, config: SlackConfig, public_url: str) -> None:
        super().__init__(config, public_url)
        self._endpoint = Endpoint(config)
        self._turn = threading.Lock()  # A sample comes from another thread.
        self._free_at = 0.0

    def send(self, notification: Notification) -> None:
        # Unescaped, a run named <!channel> would ping everyone.
        title, text, link = (
            html.escape(part(notification), quote=False) for part in (headline, details, self.link)
        )
        with self._turn:
            time.sleep(max(0.0, self._free_at - time.monotonic()))
            try:
                self._endpoint.post({"text": f"*{title}*\n{text}\n<{link}|Open the run>"})
            finally:
                self._free_at = time.monotonic() + _GAP_SECONDS

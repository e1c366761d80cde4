"""Slack's incoming webhooks."""

import html
import threading
import time
from typing import Any, Literal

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
        body = _body(headline(notification), details(notification), self.link(notification))
        with self._lock:
            time.sleep(max(0.0, self._next_post_at - time.monotonic()))
            try:
                self._endpoint.post(body)
            finally:
                self._next_post_at = time.monotonic() + _GAP_SECONDS


def _body(title: str, text: str, link: str) -> dict[str, Any]:
    """A message with no markup in it, because Slack's has no escape for `*`, `_` or a backtick.

    Slack shows `blocks`, where the style is set beside the text. It uses `text` for notifications.
    """
    elements = [
        {"type": "text", "text": title, "style": {"bold": True}},
        {"type": "text", "text": f"\n{text}\n"},
        {"type": "link", "url": link, "text": "Open the run"},
    ]
    section = {"type": "rich_text_section", "elements": elements}
    return {
        "blocks": [{"type": "rich_text", "elements": [section]}],
        # Unescaped, a run named <!channel> would ping everyone.
        "text": html.escape(f"{title}\n{text}\n{link}", quote=False),
        "mrkdwn": False,
    }

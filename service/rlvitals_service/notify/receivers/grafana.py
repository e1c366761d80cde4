"""Grafana's annotations, which the dashboards find by their tags."""

import html
from typing import Literal
from urllib.parse import quote

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.endpoint import Endpoint, HttpReceiverConfig
from rlvitals_service.notify.message import details, headline
from rlvitals_service.notify.receiver import Receiver, ReceiverContext

_MAX_TAG_VALUE = 100  # The width of the column in which Grafana stores a tag's value.


class GrafanaConfig(HttpReceiverConfig):
    type: Literal["grafana"] = "grafana"

    def build(self, context: ReceiverContext) -> Receiver:
        return GrafanaReceiver(self, context)


class GrafanaReceiver(Receiver):
    def __init__(self, config: GrafanaConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        self._endpoint = Endpoint(config, "/api/annotations")

    def send(self, notification: Notification) -> None:
        # Grafana draws the text as HTML.
        title, text, link = (
            html.escape(render(notification)) for render in (headline, details, self.link)
        )
        lines = [f"<b>{title}</b>", *text.split("\n"), f'<a href="{link}">Open the run</a>']
        milliseconds = round(notification.at * 1000)
        self._endpoint.post(
            {"time": milliseconds, "tags": _tags(notification), "text": "<br>".join(lines)}
        )


def _tags(notification: Notification) -> list[str]:
    values = {"run": notification.run, "rule": notification.alerts[0].rule}
    values |= {"severity": notification.severity, "state": notification.state}
    # Grafana would cut a value at a colon. The dashboards encode a run's name in the same way.
    encoded = {key: quote(value, safe="") for key, value in values.items()}
    return ["rlvitals", *(f"{k}:{v}" for k, v in encoded.items() if len(v) <= _MAX_TAG_VALUE)]

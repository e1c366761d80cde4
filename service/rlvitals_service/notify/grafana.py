"""Grafana's annotations, which the dashboards find by their tags."""

import html
from urllib.parse import quote

from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.config import GrafanaConfig
from rlvitals_service.notify.endpoint import Endpoint
from rlvitals_service.notify.receiver import Receiver, details, headline

_MAX_TAG_VALUE = 100  # The width of Grafana's column.


class Grafana(Receiver):
    def __init__(self, config: GrafanaConfig, public_url: str) -> None:
        super().__init__(config, public_url)
        self._endpoint = Endpoint(config, "/api/annotations")

    def send(self, notification: Notification) -> None:
        # Grafana draws the text as HTML.
        title, text, link = (
            html.escape(part(notification)) for part in (headline, details, self.link)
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

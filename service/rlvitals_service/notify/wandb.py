"""W&B's alerts."""

from collections.abc import Callable

from rlvitals_service.alerts.model import Notification
from rlvitals_service.exporters.wandb.sdk import Notice
from rlvitals_service.notify.config import WandbConfig
from rlvitals_service.notify.receiver import Receiver, details, headline

_MAX_TITLE_BYTES = 63


class Wandb(Receiver):
    def __init__(
        self, config: WandbConfig, public_url: str, alert: Callable[[Notice], None]
    ) -> None:
        super().__init__(config, public_url)
        self._alert = alert

    def send(self, notification: Notification) -> None:
        title = headline(notification)
        text = f"{title}\n{details(notification)}\n{self.link(notification)}"
        # W&B drops an alert whose title it has just seen. With the id, only a retry has that fate.
        unique = f"#{notification.incident} {title}".encode()[:_MAX_TITLE_BYTES]
        level = "ERROR" if notification.severity == "critical" else "WARN"
        level = "INFO" if notification.state == "resolved" else level
        self._alert(Notice(notification.run, unique.decode(errors="ignore"), text, level))

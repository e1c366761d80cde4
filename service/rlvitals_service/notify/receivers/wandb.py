"""W&B's alerts. The W&B export raises each one in the W&B run that has the run's metrics."""

from typing import Literal

from rlvitals.errors import SetupError
from rlvitals_service.alerts.model import Notification
from rlvitals_service.notify.message import details, headline
from rlvitals_service.notify.receiver import (
    DeliveryError,
    Receiver,
    ReceiverConfig,
    ReceiverContext,
    RunDeliveryError,
    WandbAlert,
)

_MAX_TITLE_BYTES = 63


class WandbConfig(ReceiverConfig):
    type: Literal["wandb"] = "wandb"

    def build(self, context: ReceiverContext) -> Receiver:
        return WandbReceiver(self, context)


class WandbReceiver(Receiver):
    def __init__(self, config: WandbConfig, context: ReceiverContext) -> None:
        super().__init__(config, context)
        if context.send_wandb_alert is None:
            raise SetupError("A receiver of type wandb needs wandb_project.")
        self._send_alert = context.send_wandb_alert

    def send(self, notification: Notification) -> None:
        title = headline(notification)
        text = f"{title}\n{details(notification)}\n{self.link(notification)}"
        # W&B drops an alert whose title it has just seen. With the incident's id and the
        # notification's place in it, it drops only a retry.
        earlier_of_state = notification.sequence - (notification.state == "resolved")
        place = f".{notification.sequence}" if earlier_of_state > 0 else ""
        unique = f"#{notification.incident}{place} {title}".encode()[:_MAX_TITLE_BYTES]
        level = "ERROR" if notification.severity == "critical" else "WARN"
        level = "INFO" if notification.state == "resolved" else level
        alert = WandbAlert(notification.run, unique.decode(errors="ignore"), text, level)
        try:
            self._send_alert(alert)
        except RunDeliveryError:
            raise
        except SetupError as error:
            raise RunDeliveryError(f"is not set up. {error}") from None
        except Exception as error:
            # Each run has its own W&B run, which W&B refuses for good once it has been deleted.
            raise RunDeliveryError(str(DeliveryError.of(error))) from None

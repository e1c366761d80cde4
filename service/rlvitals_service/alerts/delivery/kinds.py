"""Making the receivers that the settings ask for. A new kind needs a config and a case here."""

from collections.abc import Callable

from rlvitals_service.alerts.delivery import config
from rlvitals_service.alerts.delivery.alertmanager import Alertmanager
from rlvitals_service.alerts.delivery.grafana import Grafana
from rlvitals_service.alerts.delivery.receiver import Receiver
from rlvitals_service.alerts.delivery.slack import Slack
from rlvitals_service.alerts.delivery.wandb import Wandb
from rlvitals_service.alerts.delivery.webhook import Webhook
from rlvitals_service.exporters.wandb_sdk import Client, Notice
from rlvitals_service.settings import Settings


def build(
    settings: Settings, wandb_alert: Callable[[Notice], None] | None = None
) -> list[Receiver]:
    """Without the exporter's `wandb_alert`, a W&B alert gets a W&B run of its own."""

    def make(each: config.ReceiverConfig) -> Receiver:
        match each:
            case config.AlertmanagerConfig():
                return Alertmanager(each, settings.link_base)
            case config.SlackConfig():
                return Slack(each, settings.link_base)
            case config.WebhookConfig():
                return Webhook(each, settings.link_base)
            case config.GrafanaConfig():
                return Grafana(each, settings.link_base)
            case config.WandbConfig():
                alert = wandb_alert or Client(settings.wandb_project or "", settings.data_dir).alert
                return Wandb(each, settings.link_base, alert)

    return [make(each) for each in settings.all_receivers]

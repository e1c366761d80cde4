"""Making the receivers that the settings ask for. A new kind needs a config and a case here."""

from collections.abc import Callable

from rlvitals_service.exporters.wandb.sdk import Notice, WandbClient
from rlvitals_service.notify import config
from rlvitals_service.notify.alertmanager import Alertmanager
from rlvitals_service.notify.grafana import Grafana
from rlvitals_service.notify.receiver import Receiver
from rlvitals_service.notify.slack import Slack
from rlvitals_service.notify.wandb import Wandb
from rlvitals_service.notify.webhook import Webhook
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
                alert = (
                    wandb_alert
                    or WandbClient(settings.wandb_project or "", settings.data_dir).alert
                )
                return Wandb(each, settings.link_base, alert)

    return [make(each) for each in settings.all_receivers]

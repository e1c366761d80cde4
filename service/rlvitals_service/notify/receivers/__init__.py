"""The types of receiver. To add one, copy `webhook.py` and add its config to the union below."""

from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import Field

from rlvitals_service.notify.receiver import Receiver, ReceiverConfig, ReceiverContext, WandbAlert
from rlvitals_service.notify.receivers import alertmanager, apprise, grafana, slack, wandb, webhook

AnyReceiverConfig = Annotated[
    alertmanager.AlertmanagerConfig
    | apprise.AppriseConfig
    | slack.SlackConfig
    | webhook.WebhookConfig
    | grafana.GrafanaConfig
    | wandb.WandbConfig,
    Field(discriminator="type"),
]


def build(
    configs: Iterable[ReceiverConfig],
    public_url: str,
    send_wandb_alert: Callable[[WandbAlert], None] | None = None,
) -> list[Receiver]:
    """Make a receiver for each config. `ReceiverContext` describes the other arguments."""
    return [config.build(ReceiverContext(public_url, send_wandb_alert)) for config in configs]

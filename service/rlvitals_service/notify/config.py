"""The `[[receivers]]` tables of the config file."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr
from urllib3.util import parse_url

from rlvitals_service.config_section import Section


def check_url(url: str) -> str:
    """The error leaves the address out, since it may be a secret."""
    try:
        address = parse_url(url.strip())
    except ValueError:
        address = None
    if not (address and address.scheme in ("http", "https") and address.host):
        raise ValueError("give a whole address, starting with http:// or https://")
    return url.strip()


def _check_header(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header must be one line of ASCII text")
    return SecretStr(text)


SecretUrl = Annotated[
    SecretStr, AfterValidator(lambda url: SecretStr(check_url(url.get_secret_value())))
]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class BaseConfig(Section):
    type: str
    name: _Name | None = None
    min_severity: Literal["warning", "critical"] = "warning"

    @property
    def label(self) -> str:
        """What the outbox, health and metrics call the receiver."""
        return self.name or self.type


class HttpConfig(BaseConfig):
    url: SecretUrl
    headers: dict[_Name, Annotated[SecretStr, AfterValidator(_check_header)]] = Field(default={})


class AlertmanagerConfig(HttpConfig):
    type: Literal["alertmanager"] = "alertmanager"
    # An alert that joins a group which has already notified waits for `group_interval`, 5 minutes.
    hold_seconds: Annotated[float, Field(ge=0, le=86_400)] = 360.0
    resend_seconds: Annotated[float, Field(gt=0)] = 60.0


class SlackConfig(HttpConfig):
    type: Literal["slack"] = "slack"


class WebhookConfig(HttpConfig):
    type: Literal["webhook"] = "webhook"


class GrafanaConfig(HttpConfig):
    type: Literal["grafana"] = "grafana"


class WandbConfig(BaseConfig):
    type: Literal["wandb"] = "wandb"


ReceiverConfig = Annotated[
    AlertmanagerConfig | SlackConfig | WebhookConfig | GrafanaConfig | WandbConfig,
    Field(discriminator="type"),
]

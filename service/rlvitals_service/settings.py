"""The sidecar's settings. Flags win over `RLVITALS_*` variables, which win over the TOML file.

Rules and receivers declare their own tables of the file, and `Settings` only composes them. Nothing
here imports the store, and the parts of a sidecar are given plain values instead of importing this.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from rlvitals.errors import SetupError
from rlvitals.wire import DEFAULT_PORT, MAX_INTEGER
from rlvitals_service.alerts.config import AlertConfig
from rlvitals_service.config_section import suggest
from rlvitals_service.decoding import decode
from rlvitals_service.notify.endpoint import SecretUrl, check_url
from rlvitals_service.notify.receivers import AnyReceiverConfig
from rlvitals_service.notify.receivers.alertmanager import AlertmanagerConfig
from rlvitals_service.notify.receivers.slack import SlackConfig
from rlvitals_service.notify.receivers.wandb import WandbConfig
from rlvitals_service.notify.receivers.webhook import WebhookConfig

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rlvitals"


def _check_public_url(url: str) -> str:
    if any(char in url for char in "?#@|"):
        raise ValueError("give an address with no query or password, since it goes into links")
    return check_url(url).rstrip("/")


def _check_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("give one line of ASCII text, such as from `openssl rand -hex 24`")
    return SecretStr(text)


def _split_names(names: Any) -> Any:
    """A variable gives a list as one text, with commas or spaces between the names."""
    return names.replace(",", " ").split() if isinstance(names, str) else names


Token = Annotated[SecretStr, AfterValidator(_check_token)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="RLVITALS_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = DEFAULT_PORT
    data_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Field(
        default_factory=default_data_dir
    )
    database_url: SecretStr | None = None
    wandb_project: str | None = None
    step_timeout: Seconds = 120.0
    stale_after: Seconds = 900.0
    keep_rank_steps: Annotated[int, Field(ge=1, le=MAX_INTEGER)] = 2000
    rollout_budget_mb: Annotated[float, Field(ge=0, le=1e9)] = 256.0
    token: Token | None = None
    push_token: Token | None = None
    read_token: Token | None = None
    admin_token: Token | None = None
    no_auth: bool = False
    allowed_hosts: Annotated[list[str], NoDecode, BeforeValidator(_split_names)] = []
    tls_cert: Path | None = None
    tls_key: Path | None = None
    alerts: AlertConfig = AlertConfig()
    public_url: Annotated[str, AfterValidator(_check_public_url)] | None = None
    alertmanager_url: SecretUrl | None = None
    slack_url: SecretUrl | None = None
    webhook_url: SecretUrl | None = None
    receivers: list[AnyReceiverConfig] = []

    @property
    def link_base(self) -> str:
        """The address that links in notifications start with."""
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        return self.public_url or self.address(host, self.port)

    @property
    def has_token(self) -> bool:
        return any((self.token, self.push_token, self.read_token, self.admin_token))

    def address(self, host: str, port: int) -> str:
        scheme = "https" if self.tls_cert else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    @property
    def all_receivers(self) -> list[AnyReceiverConfig]:
        """The `[[receivers]]` tables, and the receivers that shorthands such as `slack_url` add."""
        found = list(self.receivers)
        if self.alertmanager_url:
            found.append(AlertmanagerConfig(url=self.alertmanager_url))
        if self.slack_url:
            found.append(SlackConfig(url=self.slack_url))
        if self.webhook_url:
            found.append(WebhookConfig(url=self.webhook_url))
        if self.wandb_project and not any(each.type == "wandb" for each in found):
            found.append(WandbConfig())
        return found

    @model_validator(mode="after")
    def _check_receivers(self) -> "Settings":
        names = [each.label for each in self.all_receivers]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two receivers are called {repeated[0]}. Give one of them a name.")
        if not self.wandb_project and any(each.type == "wandb" for each in self.receivers):
            raise ValueError("A receiver of type wandb needs wandb_project.")
        return self

    @field_validator("host", "port", "data_dir", "step_timeout", "stale_after", mode="before")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        """An empty host would mean every interface, and `true` would pass as 1."""
        if value == "" or isinstance(value, bool):
            raise ValueError("give it a value, or leave it out")
        return value


def load(config: Path | None = None, **flags: Any) -> Settings:
    """Combine the three sources. A flag that is None was not given."""
    values: dict[str, Any] = {"port": DEFAULT_PORT} | (_read_toml(config) if config else {})
    environment = EnvSettingsSource(Settings)()
    if environment.get("port", "").startswith("tcp://"):
        del environment["port"]  # Kubernetes sets this for a Service named rlvitals.
    values |= environment
    values |= {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**values)
    except ValidationError as error:
        raise SetupError("\n".join(map(_explain, error.errors()))) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise SetupError(f"Can't read the config file {path}: {error}") from None
    # `step-timeout`, as the flag spells it, means `step_timeout`.
    return {name.replace("-", "_"): value for name, value in table.items()}


def _explain(problem: Any) -> str:
    """Say what is wrong without repeating the value, which may be a secret."""
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        cause = problem["msg"].removeprefix("Value error, ")
        if not name:
            return str(cause)
        return f"The setting {name} is invalid: {cause}{'' if cause[-1] in '.?' else '.'}"
    return f"There is no setting {name}. {suggest(name, list(Settings.model_fields))}"

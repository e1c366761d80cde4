"""The sidecar's settings. Flags win over `RLVITALS_*` variables, which win over the TOML file."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from rlvitals.wire import DEFAULT_PORT
from rlvitals_service.alerts.config import AlertConfig, suggest
from rlvitals_service.errors import SetupError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rlvitals"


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
    alerts: AlertConfig = AlertConfig()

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
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        table = tomllib.loads(data.decode(encoding))
    except (OSError, ValueError) as error:
        raise SetupError(f"Can't read the config file {path}: {error}") from None
    # The flags' own spelling works too.
    return {name.replace("-", "_"): value for name, value in table.items()}


def _explain(problem: Any) -> str:
    """Say what is wrong without repeating the value, which may be a secret."""
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        cause = problem["msg"].removeprefix("Value error, ")
        return f"The setting {name} is invalid: {cause}{'' if cause[-1] in '.?' else '.'}"
    return f"There is no setting {name}. {suggest(name, list(Settings.model_fields))}"

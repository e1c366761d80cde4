"""A config file written for any release means the same in this one."""

import json
import os
from pathlib import Path

import pytest
from pydantic import SecretStr

from rlvitals_service import settings
from tests.formats.compare import as_far_as

SAMPLES = sorted(Path(__file__).parent.glob("*/config.toml"))


def as_text(value):
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.parent.name)
def test_every_value_of_an_old_config_file_is_still_read(sample, monkeypatch):
    for name in [name for name in os.environ if name.startswith("RLVITALS_")]:
        monkeypatch.delenv(name)
    table = settings.tomllib.loads(sample.read_text())
    written = {name.replace("-", "_"): value for name, value in table.items()}
    loaded = settings.load(sample)
    read = json.loads(json.dumps(loaded.model_dump(by_alias=True), default=as_text))
    assert as_far_as(read, written) == written
    # The outbox and the receivers' state are stored under these names.
    names = ["on-call", "team", "bot", "grafana", "wandb", "alertmanager", "slack", "webhook"]
    assert [each.label for each in loaded.all_receivers] == names

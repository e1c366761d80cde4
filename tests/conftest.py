import os
import uuid

import pytest
from hypothesis import settings

from tests.support.postgres import Postgres
from tests.support.sidecar import Sidecar

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Keep the developer's settings, spool and W&B account out of every test and subprocess."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("RLVITALS_", "WANDB_"))]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(home / "data"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session")
def sidecar(tmp_path_factory, _private_environment):
    """A sidecar with the default settings that tests share, each under its own `run`."""
    shared = Sidecar(tmp_path_factory.mktemp("sidecar")).start()
    yield shared
    shared.stop()


@pytest.fixture(scope="session")
def postgres():
    server = Postgres().start()
    yield server
    server.remove()


@pytest.fixture
def new_sidecar(tmp_path):
    """Make a sidecar of this test's own from command-line flags. Call `.start()` on it."""
    made = []

    def make(*flags, folder=tmp_path, **options):
        folder.mkdir(exist_ok=True)
        made.append(Sidecar(folder, *flags, **options))
        return made[-1]

    yield make
    for each in made:
        each.stop()


@pytest.fixture
def run():
    return f"run-{uuid.uuid4().hex[:8]}"

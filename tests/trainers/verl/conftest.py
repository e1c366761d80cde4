import importlib
import importlib.util

import pytest

from tests.support.needs import missing


@pytest.fixture(scope="session", autouse=True)
def _verl_is_installed():
    if importlib.util.find_spec("verl") is None:
        missing("needs verl's own environment: see docs/verl.md")


@pytest.fixture(scope="session")
def loop(sidecar):
    """The training loops, on a verl that loaded the plugin through its entry point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLVITALS_URL", sidecar.url)
        yield importlib.import_module("tests.trainers.verl.loop")

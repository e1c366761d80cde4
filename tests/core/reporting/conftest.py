import os

import pytest
import urllib3

from rlvitals import Reporter
from rlvitals.reporting import pipeline, transport
from tests.core.reporting.stub import Stub, accept
from tests.support.needs import PATIENCE, free_port
from tests.support.patience import REPORTER, stretch


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in list(os.environ):
        launcher = name in ("RANK", "WORLD_SIZE", "GROUP_RANK", "ENVIRONMENT")
        if launcher or name.startswith(("SLURM_", "TORCHELASTIC_")) or "_proxy" in name.lower():
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    stretch(monkeypatch, REPORTER)
    monkeypatch.setattr(transport, "TIMEOUT", urllib3.Timeout(connect=PATIENCE, read=PATIENCE))


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def nowhere():
    """The address of a free port."""
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def new_stub():
    made = []

    def make(answer=accept):
        made.append(Stub(answer))
        return made[-1]

    yield make
    for each in made:
        each.stop()


@pytest.fixture
def stub(new_stub):
    return new_stub()


@pytest.fixture
def abandon(monkeypatch):
    """Close a reporter without waiting for its sidecar."""

    def close(reporter):
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "SIDECAR_PATIENCE_SECONDS", 0)
            reporter.close()

    return close


@pytest.fixture
def new_reporter(run, spool, abandon):
    made = []

    def make(url, run=run, **options):
        made.append(Reporter(run, url, **{"spool_dir": spool, **options}))
        return made[-1]

    yield make
    for each in made:
        abandon(each)


@pytest.fixture
def warned(caplog, run):
    """Call it for the warnings of this test's run so far."""
    return lambda: [message for message in caplog.messages if f"(run {run!r})" in message]

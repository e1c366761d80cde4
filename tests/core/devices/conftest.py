import pytest

import rlvitals as rv
from rlvitals.devices import pinned


@pytest.fixture(autouse=True)
def _own_buffers(monkeypatch):
    monkeypatch.setattr(pinned, "_all_buffers", [])
    monkeypatch.setattr(pinned, "_rings", {})


@pytest.fixture
def reporter(sidecar, run):
    with rv.Reporter(run, sidecar.url) as reporter:
        yield reporter

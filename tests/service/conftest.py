import pytest

from tests.support.alerts import Watched
from tests.support.store import Store


@pytest.fixture
def store(tmp_path):
    opened = Store(tmp_path / "data")
    yield opened
    opened.database.close()


@pytest.fixture
def watched(store):
    return Watched(store)

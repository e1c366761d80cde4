import time

import pytest


@pytest.fixture
def store(store):
    """The exporters read the real clock, so the store's starts there."""
    store.now = time.time()
    return store

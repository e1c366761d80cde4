import time

import msgspec
import pytest

from rlvitals import wire
from rlvitals_service.store import ingest, timeouts
from rlvitals_service.store.database import Database


class Store:
    """A real database that is pushed to without HTTP, at a time of the test's choosing."""

    def __init__(self, data_dir):
        self.data_dir = data_dir
        self.database = Database(data_dir)

    def push(self, run, *records, ago=0, **fields):
        push = msgspec.convert({"run": run, "records": records, **fields}, wire.Push)
        with self.database.write() as tx:
            [reply] = ingest.ingest(tx, [ingest.Prepared(push)], time.time() - ago)
        assert isinstance(reply, wire.Reply), reply

    def step(self, run, step, stats, **fields):
        self.push(run, {"step": step, "last": True, "stats": stats}, **fields)

    def time_out(self, ago=0):
        """Close the open steps as partial."""
        assert timeouts.expire(self.database, time.time() - ago, timeout=0)


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "data")
    yield made
    made.database.close()

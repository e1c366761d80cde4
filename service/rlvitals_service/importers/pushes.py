"""Loading a past run into a store of its own."""

import time
from itertools import islice
from pathlib import Path

from rlvitals import wire
from rlvitals_service.errors import SetupError
from rlvitals_service.importers import contents
from rlvitals_service.store import timeouts
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import ingest

_BATCH = 1000


def load(database: Database, path: Path) -> list[str]:
    """Store every push, close the steps that are left open, and return the runs."""
    runs: dict[str, None] = {}
    pushes = contents.read_checked(path)
    while batch := list(islice(pushes, _BATCH)):
        with database.write() as tx:
            outcomes = ingest(tx, [prepared for _, prepared in batch], time.time())
        for (where, prepared), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, wire.PushError):
                raise SetupError(f"{where}: {outcome}")
            runs[prepared.push.run] = None
    if not runs:
        raise SetupError(f"{path} holds no pushes. Give a past run.")
    while timeouts.expire(database, time.time(), timeout=-1):
        pass
    return list(runs)

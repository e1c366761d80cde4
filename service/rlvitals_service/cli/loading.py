"""Loading a file straight into a store, so that it can be backtested without a sidecar."""

import time
from itertools import islice
from pathlib import Path

from rlvitals import wire
from rlvitals.errors import SetupError
from rlvitals_service.importers.contents import read_checked
from rlvitals_service.importers.name_map import NO_NAME_MAP, NameMap
from rlvitals_service.store import timeouts
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import ingest

_PUSHES_PER_TRANSACTION = 1000


def load_file(
    database: Database, path: Path, encoding: str | None = None, name_map: NameMap = NO_NAME_MAP
) -> list[str]:
    """Store every push, close the steps that are left open, and return the runs' names."""
    runs: dict[str, None] = {}
    pushes = read_checked(path, encoding, name_map)
    while batch := list(islice(pushes, _PUSHES_PER_TRANSACTION)):
        with database.write() as tx:
            outcomes = ingest(tx, [checked for _, checked in batch], time.time())
        for (where, checked), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, wire.PushError):
                raise SetupError(f"{where}: {outcome}")
            runs[checked.push.run] = None
    while timeouts.expire(database, time.time(), timeout=-1):
        pass
    return list(runs)

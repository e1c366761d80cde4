"""Loading a file with one push per line into a store of its own."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rlvitals_service.errors import RequestError, SetupError
from rlvitals_service.store import parse, timeouts
from rlvitals_service.store.database import Database
from rlvitals_service.store.ingest import Prepared, ingest

_BATCH = 1000

logger = logging.getLogger(__name__)


def load(database: Database, path: Path) -> list[str]:
    """Store every push, close the steps that are left open, and return the runs."""
    runs: dict[str, None] = {}
    pushes = _read(path)
    while batch := list(islice(pushes, _BATCH)):
        with database.write() as tx:
            outcomes = ingest(tx, [prepared for _, prepared in batch], time.time())
        for (number, prepared), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, RequestError):
                raise SetupError(f"{path}, line {number}: {outcome}")
            runs[prepared.push.run] = None
    if not runs:
        raise SetupError(f"{path} holds no pushes. Give a file with one push per line.")
    while timeouts.expire(database, time.time(), timeout=-1):
        pass
    return list(runs)


def _read(path: Path) -> Iterator[tuple[int, Prepared]]:
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield number, parse.prepare(line.encode())
                except RequestError as error:
                    if line.endswith("\n") or error.status != 400 or number == 1:
                        raise SetupError(f"{path}, line {number}: {error}") from None
                    logger.warning("%s, line %d is cut off, and was left out.", path, number)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Can't read {path} as UTF-8 text: {error}") from None

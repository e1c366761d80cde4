"""What the alerts read, in the order in which it was stored: changes to steps, and rollouts."""

from collections.abc import Iterator
from heapq import merge
from itertools import islice

from rlvitals_service.store import log, streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

Entry = log.Change | reading.Arrival

_CHANGES_PER_READ = 128


def head(tx: Transaction) -> int:
    """The position of the newest entry."""
    return max(log.head(tx), reading.head(tx))


def read(tx: Transaction, after: int, limit: int) -> Iterator[Entry]:
    """The next entries of all runs."""
    changes: Iterator[Entry] = log.scan(tx, after, limit)
    return islice(merge(changes, reading.arrivals(tx, after, limit), key=_position), limit)


def of_run(tx: Transaction, run: str) -> Iterator[Entry]:
    """All of one run's entries, as far as its rollouts are still stored."""
    roles = streams.of_run(tx, run)
    arrivals = [
        reading.Arrival(sample.id, stream.id, run, stream.role, sample.step)
        for stream in roles
        for sample in reading.all_samples(tx, Window(stream.id))
    ]
    changes = _changes(tx, [stream.id for stream in roles])
    return iter(merge(changes, sorted(arrivals, key=_position), key=_position))


def _changes(tx: Transaction, stream_ids: list[int]) -> Iterator[Entry]:
    start, position = None, 0
    while position != start:
        start = position
        for change in log.scan_streams(tx, stream_ids, start, _CHANGES_PER_READ):
            position = change.id
            yield change


def _position(entry: Entry) -> int:
    return entry.id

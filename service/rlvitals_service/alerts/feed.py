"""What the alerts read, in the order in which it was stored: changes to steps, and rollouts."""

from collections.abc import Iterator
from heapq import merge

from rlvitals_service.store import log, streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

Entry = log.Change | reading.Arrival

_CHANGES_PER_READ = 500


def head(tx: Transaction) -> int:
    """The position of the newest entry."""
    return max(log.head(tx), reading.head(tx))


def read(tx: Transaction, after: int, limit: int) -> list[Entry]:
    """The next entries of all runs."""
    entries: list[Entry] = [*log.read(tx, after, limit), *reading.arrivals(tx, after, limit)]
    return sorted(entries, key=_position)[:limit]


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
    position = 0
    while changes := log.read_streams(tx, stream_ids, position, _CHANGES_PER_READ):
        yield from changes
        position = changes[-1].id


def _position(entry: Entry) -> int:
    return entry.id

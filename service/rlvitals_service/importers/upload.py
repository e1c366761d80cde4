"""Sending a past run to the sidecar."""

from collections import defaultdict
from collections.abc import Iterator
from time import monotonic, sleep

import msgspec

from rlvitals import wire
from rlvitals_service.client import Client, RefusedError
from rlvitals_service.importers.plan import Entry, Run, Source

# A statistic takes over 20 bytes, so this also keeps a push under 30,000 values.
_BATCH_BYTES = 512 * 1024
_BATCH_RECORDS = 2000
_RETRY_AFTER_SECONDS = 2  # What the sidecar asks for.
_PATIENCE_SECONDS = 300


def stored(client: Client, run: str) -> Iterator[wire.Push]:
    """Every record that the sidecar holds under this name."""
    try:
        with client.open("GET", "/v1/export", run=run, format="jsonl") as reply:
            yield from map(msgspec.json.Decoder(wire.Push).decode, filter(None, reply))
    except RefusedError as error:
        if error.status != 404:
            raise


def batches(run: Run, entries: list[Entry]) -> Iterator[wire.Push]:
    """Pushes in which the ranks advance together. Each sender's last one closes it."""
    ends = {source: index for index, (source, _) in enumerate(entries)}
    waiting: defaultdict[Source, list[wire.Record]] = defaultdict(list)
    size = count = 0
    for index, (source, record) in enumerate(entries):
        waiting[source].append(record)
        size, count = size + len(msgspec.json.encode(record)), count + 1
        if size >= _BATCH_BYTES or count >= _BATCH_RECORDS or index == len(entries) - 1:
            for sender, records in waiting.items():
                names = {name for record in records for name in record.stats}
                unpooled = sorted(names & run.roles[sender.role].unpooled)
                closed = ends[sender] <= index and sender in run.closable
                yield wire.Push(run.name, records, *sender, closed, unpooled, True)
            waiting.clear()
            size = count = 0


def send(client: Client, push: wire.Push) -> int:
    """Push, waiting while the sidecar is busy. Return how many records were new to it."""
    body = msgspec.json.encode(push)
    deadline, pause = monotonic() + _PATIENCE_SECONDS, _RETRY_AFTER_SECONDS
    while True:
        try:
            return int(client.call("POST", "/v1/push", body)["accepted"])
        except RefusedError as error:
            if error.status != 503 or monotonic() > deadline:
                raise
        sleep(pause)
        pause = min(2 * pause, 30)

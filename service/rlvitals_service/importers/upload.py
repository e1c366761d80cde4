"""Sending a past run to the sidecar."""

from collections import defaultdict
from collections.abc import Iterator
from time import monotonic, sleep

import msgspec

from rlvitals import wire
from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.http import Backoff
from rlvitals_service.importers.contents import ImportedRun, RecordSource, SourcedRecord, source_of
from rlvitals_service.importers.spilling import SpillingList

# A statistic takes over 20 bytes, so this also keeps a push under 30,000 values.
_BATCH_BYTES = 512 * 1024
_BATCH_RECORDS = 2000
_GIVE_UP_SECONDS = 300


def stored(
    client: SidecarConnection, run: str, first_step: int | None = None
) -> Iterator[wire.Push]:
    """The records that the sidecar holds under this name."""
    query = {"run": run, "format": "jsonl", "from": first_step}
    try:
        with client.open("GET", "/v1/export", **query) as reply:
            yield from map(msgspec.json.Decoder(wire.Push).decode, filter(None, reply))
    except RefusedError as error:
        if error.status != 404:
            raise


def without_stored_configs(run: ImportedRun, stored: Iterator[wire.Push]) -> Iterator[wire.Push]:
    """Pass `stored` on, and take the configs that it has out of `run`."""
    for push in stored:
        if push.config or push.tags:
            run.configs.pop(source_of(push), None)
        yield push


def config_pushes(run: ImportedRun) -> Iterator[wire.Push]:
    """Send them after the records, because they say how their processes ended."""
    for sender, flat in run.configs.items():
        fields = sender._asdict() | run.exported.get(sender, {}) | msgspec.to_builtins(flat)
        closed = sender in run.closable
        yield wire.Push(run.name, [], closed=closed, imported=True, **fields)


def batches(run: ImportedRun, entries: SpillingList[SourcedRecord]) -> Iterator[wire.Push]:
    """Pushes in which the ranks advance together. Each process's last push closes it."""
    last_index = {source: index for index, (source, _) in enumerate(entries)}
    waiting: defaultdict[RecordSource, list[wire.Record]] = defaultdict(list)
    size = count = 0
    for index, (source, record) in enumerate(entries):
        waiting[source].append(record)
        size, count = size + len(msgspec.json.encode(record)), count + 1
        if size >= _BATCH_BYTES or count >= _BATCH_RECORDS or index == len(entries) - 1:
            for sender, records in waiting.items():
                names = {name for record in records for name in record.stats}
                unpooled = sorted(names & run.roles[sender.role].unpooled)
                closed = last_index[sender] <= index and sender in run.closable
                fields = sender._asdict() | run.exported.get(sender, {})
                if last_index[sender] > index:
                    fields.pop("error", None)
                yield wire.Push(
                    run.name, records, closed=closed, unpooled=unpooled, imported=True, **fields
                )
            waiting.clear()
            size = count = 0


def send(client: SidecarConnection, push: wire.Push) -> wire.Reply:
    """Push, waiting while the sidecar is busy."""
    body = msgspec.json.encode(push)
    deadline = monotonic() + _GIVE_UP_SECONDS
    backoff = Backoff(first=2, longest=30)  # A busy sidecar asks for 2 seconds.
    while True:
        try:
            return msgspec.convert(client.call("POST", "/v1/push", body), wire.Reply)
        except RefusedError as error:
            if error.status != 503 or monotonic() > deadline:
                raise
        sleep(backoff.next_delay())

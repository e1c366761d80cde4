"""Sending a watcher's records from its journal, and telling the sidecar that the run is live."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

import msgspec
from msgspec.structs import replace

from rlvitals import wire
from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.http import Backoff
from rlvitals_service.importers import comparing, upload
from rlvitals_service.importers.contents import ImportedRun
from rlvitals_service.importers.following.journal import Journal, WatchedRole
from rlvitals_service.intake.check import check_push

_BATCH_BYTES = 512 * 1024
_BATCH_RECORDS = 500

logger = logging.getLogger(__name__)
_decode = msgspec.json.Decoder(wire.Push).decode


class Delivery:
    """A record leaves the journal once the sidecar has it. Its `seq` makes a repeat harmless."""

    def __init__(self, client: SidecarConnection, journal: Journal) -> None:
        self._client, self._journal = client, journal
        self._compared: set[str] = set()
        self._backoff: Backoff | None = None
        self._retry_at = self._heartbeat_at = 0.0
        self._heartbeat_seconds = 10.0
        self._warned: set[str] = set()

    def turn(self) -> bool:
        """Send a batch of each run, unless the sidecar has just failed. Return whether any went."""
        if monotonic() < self._retry_at:
            return False
        try:
            has_sent = sum(map(self._send_batch, self._journal.state.runs)) > 0
            if monotonic() >= self._heartbeat_at:
                for run, name, role in self._open_roles():
                    self._send(_heartbeat(run, name, role))
                    self._heartbeat_at = monotonic() + self._heartbeat_seconds
        except comparing.DifferentRunError:
            raise
        except SetupError as error:
            if not self._backoff:
                logger.warning("%s Reading goes on, and the values are kept for it.", error)
                self._backoff = Backoff(first=0.5, longest=5)
            self._retry_at = monotonic() + self._backoff.next_delay()
            return False
        if self._backoff and has_sent:
            logger.info("The sidecar is taking values again.")
            self._backoff = None
        return has_sent

    def close(self) -> None:
        """Say that no more is coming, so that the silence raises no alert."""
        with self._journal.transaction(), suppress(SetupError):
            for run, name, role in self._open_roles():
                self._send(replace(_heartbeat(run, name, role), closed=True))
                role.open_attempt = None

    def _open_roles(self) -> Iterator[tuple[str, str, WatchedRole]]:
        for run, watched in self._journal.state.runs.items():
            for name, role in watched.roles.items():
                if role.open_attempt is not None:
                    yield run, name, role

    def _send_batch(self, run: str) -> bool:
        if run not in self._compared and list(self._journal.unsent(run, 1)):
            self._leave_out_stored(run)
            self._compared.add(run)
        pushes: dict[bytes, wire.Push] = {}
        size = last_id = 0
        for last_id, encoded in list(self._journal.unsent(run, _BATCH_RECORDS)):  # noqa: B007
            push = _decode(encoded)
            empty = replace(push, records=[], unpooled=[])
            batch = pushes.setdefault(msgspec.json.encode(empty), empty)
            batch.records += push.records
            batch.unpooled = sorted({*batch.unpooled, *push.unpooled})
            if (size := size + len(encoded)) >= _BATCH_BYTES:
                break
        if not pushes:
            return False
        for push in pushes.values():
            self._send(push)
        with self._journal.transaction():
            self._journal.remove(run, last_id)
            for push in pushes.values():
                if not push.started and push.world_size == 1:  # An export has its own ending.
                    self._journal.state.runs[run].roles[push.role].open_attempt = push.attempt
        return True

    def _leave_out_stored(self, run: str) -> None:
        """An import, or a watcher whose journal is gone, may have sent some of these values."""
        watched = self._journal.state.runs[run]
        first_step = None
        if watched.is_ours:
            pushes = (_decode(encoded) for _, encoded in self._journal.unsent(run))
            first_step = min((each.step for push in pushes for each in push.records), default=0)
        stored = list(upload.stored(self._client, run, first_step))
        with self._journal.transaction():
            if stored:
                unsent, last_id = ImportedRun(run), 0
                for last_id, encoded in self._journal.unsent(run):  # noqa: B007
                    unsent.add(check_push(_decode(encoded)), run)
                missing = comparing.missing(unsent, stored, is_same_run=watched.is_ours)
                self._journal.remove(run, last_id)
                for source, record in missing:
                    unpooled = sorted(unsent.roles[source.role].unpooled & record.stats.keys())
                    fields = source._asdict()
                    self._journal.add(wire.Push(run, [record], unpooled=unpooled, **fields))
            watched.is_ours = True

    def _send(self, push: wire.Push) -> None:
        answer = self._client.call("POST", "/v1/push", msgspec.json.encode(push))
        reply = msgspec.convert(answer, wire.Reply)
        self._heartbeat_seconds = reply.heartbeat_seconds or self._heartbeat_seconds
        for warning in sorted(set(reply.warnings) - self._warned):
            self._warned.add(warning)
            logger.warning("%s", warning)


def _heartbeat(run: str, name: str, role: WatchedRole) -> wire.Push:
    return wire.Push(run, [], name, attempt=role.open_attempt or 0, started=0.0)

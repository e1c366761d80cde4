"""One turn of following: read what is new, store it in the journal, and send it."""

import logging
import re
import stat
import time
from dataclasses import replace

import msgspec

from rlvitals import dialects, wire
from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals_service.decoding import decode
from rlvitals_service.importers import contents, formats, tensorboard
from rlvitals_service.importers.following import live_rows
from rlvitals_service.importers.following.delivery import Delivery
from rlvitals_service.importers.following.event_tail import EventTail
from rlvitals_service.importers.following.journal import Journal, WatchedRole, WatchedRun
from rlvitals_service.importers.following.stretches import Found, StretchReader, whole
from rlvitals_service.importers.following.text_tail import TextTail
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.name_map import NameMap
from rlvitals_service.importers.rows import LocatedPush, LoggedRows
from rlvitals_service.intake.check import check_push

# A list of rows, or a trainer_state.json, as opposed to JSON Lines.
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*\{\s*"|\{((?!\}\s*\n).)*?"log_history"\s*:\s*\[)', re.DOTALL)
_DOCUMENT_START_BYTES = 2048
_FINISH_SECONDS = 5

logger = logging.getLogger(__name__)


class Watcher:
    """Follows one file or folder. `run` renames its only run, or picks one of several."""

    def __init__(
        self,
        file: InputFile,
        run: str | None,
        name_map: NameMap,
        client: SidecarConnection,
        journal: Journal,
    ) -> None:
        self._file, self._run, self._journal = file, run, journal
        self._name_map = name_map
        self.state = state = journal.state
        self._text = TextTail(file.path, state.text, file.encoding)
        self._stretches = StretchReader(file.path, state.context)
        self._events = EventTail(file.path, state.events)
        self._delivery = Delivery(client, journal)
        self._document_version: tuple[int, int] | None = None
        self._has_caught_up = False

    @property
    def problem(self) -> str | None:
        """Why the file has given no rows yet, if it resembles some format."""
        return self._stretches.problem

    def turn(self) -> bool:
        """Read a stretch and send a batch. Return whether the next turn should follow at once."""
        try:
            has_read = self._read()
        except OSError as error:
            path = self._file.path
            if isinstance(error, PermissionError) and not self._has_caught_up:
                raise SetupError(f"Can't read {path}: {error.strerror}.") from None
            logger.warning("Can't read %s: %s. Trying again.", path, error.strerror or error)
            self._text.close()
            return False
        # What the sidecar already holds can only be compared with all that the file held.
        self._has_caught_up = self._has_caught_up or not (has_read or self._events.is_behind)
        return (self._has_caught_up and self._delivery.turn()) or has_read

    def finish(self) -> None:
        """Take in the lines that a job wrote just before it stopped the watcher."""
        deadline = time.monotonic() + _FINISH_SECONDS
        while (self.turn() or self._events.is_behind) and time.monotonic() < deadline:
            pass
        self._delivery.close()

    def close(self) -> None:
        self._text.close()

    def _read(self) -> bool:
        file = self._file
        if file.path.exists():
            mode = file.path.stat().st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise SetupError(f"{file.path} is not a file or folder. Write it to one with tee.")
            if "tfevents" in file.path.name or tensorboard.matches(file):
                return self._read_events()
            if _is_document(file):
                return self._read_document()
        return self._read_lines()

    def _read_lines(self) -> bool:
        if not (lines := self._text.read()):
            return False
        found = self._stretches.read(lines)
        with self._journal.transaction():
            self.state.text = self._text.position
            self.state.is_rereading |= lines[0].number == 1
            self._take(found)
        return True

    def _read_events(self) -> bool:
        if not (new := self._events.read()).events:
            return False
        found = tensorboard.read(new)
        found.rows = list(found.rows)
        with self._journal.transaction():
            self._take(found)
        return True

    def _read_document(self) -> bool:
        """A file that is written anew each time has to be read anew."""
        status = self._file.path.stat()
        if self._document_version == (version := (status.st_size, status.st_mtime_ns)):
            return False
        self._document_version = version
        file = replace(self._file)
        try:
            found = whole(formats.format_of(file).read(file))
        except SetupError as error:
            logger.warning("%s It is read again when it changes.", error)
            return False
        with self._journal.transaction():
            self.state.is_rereading = True
            self._take(found)
        return True

    def _take(self, found: Found) -> None:
        if isinstance(found, LoggedRows):
            rows = [r for r in found.rows if self._is_new((r.run, r.role, r.step, r.values))]
            new = replace(found, rows=rows)
            pushes = list(live_rows.to_pushes(new, self.state.progress, self._name_map))
        else:
            pushes = [(where, push) for where, push in found if self._is_new(push)]
        for where, push in self._chosen(pushes):
            try:
                checked = check_push(push)
            except wire.PushError as error:
                logger.warning("Left out: %s: %s", where, error)
                continue
            run = self.state.runs.setdefault(push.run, WatchedRun())
            role = run.roles.setdefault(push.role, WatchedRole())
            role.metrics |= checked.metrics
            push.records = contents.records_of(checked)
            # As in an import, a log is one process, whose start is unknown.
            push.started = push.started or 0.0
            for record in push.records:
                if record.seq is None:
                    record.seq, role.next_seq = role.next_seq, role.next_seq + 1
            for records in [[record] for record in push.records] or [[]]:
                self._journal.add(msgspec.structs.replace(push, records=records, imported=False))

    def _is_new(self, content: object) -> bool:
        """False for the rows that a rewritten file repeats, up to the first that differs."""
        if self._journal.see(repr(content)):
            self.state.is_rereading = False
        return not self.state.is_rereading

    def _chosen(self, pushes: list[LocatedPush]) -> list[LocatedPush]:
        """The pushes of the run that `--run` means, under that name."""
        if self._run is None or not pushes:
            return pushes
        names = {push.run for _, push in pushes}
        if self.state.chosen_run is None:
            if (
                not (wanted := names & {self._run, dialects.normalise(self._run)})
                and len(names) > 1
            ):
                raise SetupError(
                    f"{self._file.path} holds {len(names)} runs: "
                    f"{', '.join(map(repr, sorted(names)[:10]))}. "
                    "Give --run one of those names, or leave it out to follow them all."
                )
            self.state.chosen_run = min(wanted or names)
        for other in sorted(names - {self.state.chosen_run}):
            logger.warning("The run %r is left out. Without --run, all are followed.", other)
        return [
            (where, msgspec.structs.replace(push, run=self._run))
            for where, push in pushes
            if push.run == self.state.chosen_run
        ]


def _is_document(file: InputFile) -> bool:
    """Whether the file can only be read as a whole."""
    with file.path.open("rb") as content:
        start = content.read(_DOCUMENT_START_BYTES)
    text = start.decode() if start.isascii() else decode(start)
    return file.is_compressed or bool(_JSON_DOCUMENT.match(text))

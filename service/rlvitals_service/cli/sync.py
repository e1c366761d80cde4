"""`rlvitals sync`: delivers a spool, for a job that has no route to the sidecar or has ended."""

import contextlib
import math
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from rlvitals import wire
from rlvitals.errors import SetupError
from rlvitals.http import Backoff
from rlvitals.reporting import files, folders, rollout_spool
from rlvitals.reporting.delivery import PushFields, SenderDelivery
from rlvitals.reporting.transport import Failed, Refused, Transport
from rlvitals.text import plain
from rlvitals.warn_once import WarnOnce
from rlvitals_service.cli.options import AsJson, Token, Url, print_json

_TRIES = 5


class SyncedRun(msgspec.Struct):
    """What one sync did for a run.

    Attributes:
        accepted: Records that were new to the sidecar. It had the `duplicates` already.
        superseded: New records that don't count, because their steps are another launch's.
        running: How many of its reporters may still be running.
        vanished: How many offline reporters are gone without having closed, as when killed.
        rollouts: Sampled responses that were new to the sidecar.
    """

    run: str
    accepted: int = 0
    duplicates: int = 0
    superseded: int = 0
    running: int = 0
    vanished: int = 0
    rollouts: int = 0


class _UploadedRun(msgspec.Struct):
    run: str


class _Problems(WarnOnce):
    """Prints each distinct problem. Any one gives the exit status 1."""

    def __init__(self) -> None:
        super().__init__("")
        self.messages: list[str] = []

    def warn(self, kind: str, message: str, subject: str = "") -> None:
        if message not in self.messages:
            self.messages.append(message)
            print(f"rlvitals: {plain(message)}", file=sys.stderr)


def sync(
    spool_dir: Annotated[
        Path | None,
        typer.Argument(
            envvar="RLVITALS_SPOOL_DIR",
            help="The spool, or one run's folder in it.",
            show_default="the reporter's",
        ),
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Deliver spooled records. It is safe to repeat, and while the job runs."""
    root = (spool_dir or files.default_root()).expanduser()
    problems = _Problems()
    try:
        session = _Sync(Transport(url, token), problems)
    except ValueError as error:
        raise SetupError(str(error)) from None
    try:
        paths = folders.find(root)
    except OSError as error:
        raise SetupError(
            f"Can't read {error.filename}: {error.strerror}. Give the job's RLVITALS_SPOOL_DIR, "
            "and run this as the user who ran the job."
        ) from None
    session.deliver([folder for path in paths if (folder := folders.read_folder(path, problems))])
    session.deliver_rollouts(rollout_spool.find(root))
    if as_json:
        print_json({"runs": msgspec.to_builtins(list(session.runs.values()))})
    else:
        lines = [plain(_describe(run)) for run in session.runs.values()]
        print("\n".join(lines) or f"No records to send in {root}.")
    if problems.messages:
        raise typer.Exit(1)


def _describe(run: SyncedRun) -> str:
    text = f"{run.run}: {run.accepted:,} new records, and {run.duplicates:,} sent before."
    if run.rollouts:
        text += f" {run.rollouts:,} new rollouts."
    if run.superseded:
        text += f" {run.superseded:,} don't count, because their steps belong to another launch."
    if run.vanished:
        text += (
            f" {run.vanished:,} of its reporters stopped without closing, so a launch was killed,"
            " unless this folder is a copy made while it ran."
        )
    return text + (" It may still be running, so sync again later." if run.running else "")


class _FolderSync:
    """One sender's folder, as it was when the sync began."""

    def __init__(self, folder: folders.SpoolFolder, delivery: SenderDelivery) -> None:
        self._folder, self._delivery = folder, delivery
        # Both are read before the segments are listed, so that no last record is missed.
        # A reporter writes its ending before it lets go, so this order misses no ending either.
        self.in_use = folder.is_in_use()
        self.ending = folder.ending()
        self._segments = folder.segments()

    def schedule(self) -> list[tuple[float, Path | None]]:
        """Each segment with the time when it was begun, and last of all None for the ending."""
        timed, begun = [], 0.0
        for path in self._segments:
            begun = max(begun, folders.first_record_time(path))
            timed.append((begun, path))
        return [*timed, (begun if timed else math.inf, None)]

    def send_segment(self, path: Path) -> None:
        growing = self.in_use and path == self._segments[-1]
        # A reporter may have sent and deleted it meanwhile.
        with contextlib.suppress(FileNotFoundError):
            records = folders.read_records(path, self._delivery.warnings, growing=growing)
            self._delivery.send(records)
            # A running reporter appends to its last segment and, if online, reads the others.
            if not self.in_use or (self._folder.header.offline and not growing):
                with contextlib.suppress(OSError):  # A read-only spool is only sent again.
                    path.unlink()

    def finish(self) -> None:
        # A segment that couldn't be read comes with a later sync, and then fills its gap.
        self._delivery.send_ending(self.ending)
        if not self.in_use:
            folders.remove(self._folder.path)


class _Sync:
    """Sends no heartbeat, so the sidecar raises no alert for the silence between two syncs."""

    def __init__(self, transport: Transport, problems: _Problems) -> None:
        self.runs: dict[str, SyncedRun] = {}
        self._transport, self._problems = transport, problems
        self._shown: set[str] = set()

    def deliver(self, found: list[folders.SpoolFolder]) -> None:
        """Send segments in the order of their making, so that the ranks advance together."""
        work = []
        for folder in found:
            sender = folder.header.sender
            each = _FolderSync(
                folder,
                SenderDelivery(sender, folder.path, self._push, self._problems, folder.config()),
            )
            run = self.runs.setdefault(sender.run, SyncedRun(sender.run))
            run.running += each.in_use and not each.ending
            run.vanished += folder.header.offline and not (each.in_use or each.ending)
            work += [(when, each, path) for when, path in each.schedule()]
        for _, each, path in sorted(work, key=lambda item: item[0]):
            try:
                if path:
                    each.send_segment(path)
                else:
                    each.finish()
            except OSError as error:
                self._problems.warn("unreadable", f"skipped part of the spool: {error}.")

    def deliver_rollouts(self, paths: list[Path]) -> None:
        """Call it after `deliver`, so that rollouts hold up no record."""
        for path in paths:
            try:
                body = rollout_spool.read(path)
                run = msgspec.json.decode(body or b"", type=_UploadedRun).run
            except FileNotFoundError:  # Its reporter has sent it meanwhile.
                continue
            except (OSError, msgspec.DecodeError):
                self._problems.warn("unreadable", f"can't read the rollouts in {path}. Delete it.")
                continue
            outcome = self._retry(body or b"", wire.ROLLOUTS_ROUTE)
            if isinstance(outcome, Failed):
                problem = outcome.problem
                if outcome.is_unknown_route:
                    problem = "The sidecar takes no rollouts. Upgrade it."
                self._problems.warn("rollouts", f"{problem} The rollouts stay in the spool.")
                return
            if isinstance(outcome, Refused):
                self._problems.warn("rollouts", f"the sidecar refused rollouts: {outcome.problem}")
            else:
                self.runs.setdefault(run, SyncedRun(run)).rollouts += outcome.accepted
            rollout_spool.delete(path)

    def _retry(self, body: bytes, route: str) -> wire.Reply | Refused | Failed:
        backoff = Backoff(0.1, 10)
        for _ in range(_TRIES - 1):
            if not isinstance(outcome := self._transport.push(body, route), Failed):
                return outcome
            time.sleep(max(backoff.next_delay(), outcome.retry_after))
        return self._transport.push(body, route)

    def _push(self, fields: PushFields) -> wire.Reply | Refused:
        outcome = self._retry(msgspec.json.encode(fields), "/v1/push")
        if isinstance(outcome, Failed):
            raise SetupError(f"{outcome.problem} What was not sent stays in the spool.")
        if isinstance(outcome, wire.Reply):
            run = self.runs[fields["run"]]
            run.accepted += outcome.accepted
            run.duplicates += outcome.duplicates
            run.superseded += outcome.superseded
            for warning in sorted(set(outcome.warnings) - self._shown):
                print(f"rlvitals: {plain(run.run)}: {warning}", file=sys.stderr)
            self._shown.update(outcome.warnings)
        return outcome

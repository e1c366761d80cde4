"""The reporters of one run, role and rank that are open together in a process are one sender."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rlvitals import configs, wire
from rlvitals.reporting import endings, pipeline
from rlvitals.reporting.identity import Identity, Place
from rlvitals.reporting.inbox import AlertInbox
from rlvitals.reporting.pipeline import Pipeline
from rlvitals.reporting.timeline import Marker, StepHistory, Timeline
from rlvitals.reporting.transport import Transport
from rlvitals.warn_once import WarnOnce


class Destination(NamedTuple):
    """Where records go. Offline, they go only to the spool."""

    url: str | None
    token: str | None
    spool_root: Path
    offline: bool

    def transport(self) -> Transport | None:
        return None if self.offline else Transport(self.url, self.token)


class Member:
    """One reporter's part in a shared sender. It outlives a reporter that is dropped unclosed.

    Attributes:
        accepting: Where its calls go. None sends the next call through `SharedSender.admit`.
        resting: Its trainer's `train()` has ended, so it doesn't keep the sender from ending.
        config: Its config and tags, if it has any and its rank sends them.
    """

    def __init__(self, reporter: object, sender: SharedSender) -> None:
        self.sender, self.history = sender, StepHistory()
        self.accepting: Pipeline | None = None
        self.has_logged = self.resting = False
        self.config: configs.FlatConfig | None = None
        self._reporter = weakref.ref(reporter)
        # Python keeps the last unhandled exception. One from before now is not this run's end.
        self._earlier_error = endings.unhandled_error()

    @property
    def is_open(self) -> bool:
        return self in self.sender.members

    @property
    def is_dropped(self) -> bool:
        return self._reporter() is None

    def failure(self, error: BaseException | None) -> str | None:
        """What to tell the sidecar of `error`. None if it is no failure of this run."""
        if error is None or error is self._earlier_error or endings.is_normal_end(error):
            return None
        return endings.describe(error, [self.sender.destination.token or ""])


# By run, role, rank and the sidecar's address.
_latest: dict[tuple[str, str, int, str | None], SharedSender] = {}
_open: list[SharedSender] = []
_exit_hook_pid: int | None = None
# It guards opening and ending, and an ordinary `log` never takes it. It is re-entrant because a
# reporter may be called in a signal handler.
_lock = threading.RLock()


class SharedSender:
    """A sender, and the open reporters that log to it.

    It can end while they are open, as when `train()` returns. Their next call continues it.
    """

    def __init__(self, identity: Identity, destination: Destination, warnings: WarnOnce) -> None:
        self.identity, self.destination, self.warnings = identity, destination, warnings
        self.members: list[Member] = []
        self._has_logged = self._has_trained = self._has_ended = self._has_failed = False
        # The failure of a reporter that closed before the others. It stands unless they log again.
        self._pending_failure: str | None = None
        # What each member has added to the current sender's config.
        self._configs: dict[Member, configs.FlatConfig] = {}
        self._inbox = AlertInbox()
        self._timeline = Timeline(self._next_identity, warnings)
        self.pipeline = self._open_pipeline(first_seq=0)

    def admit(self, member: Member) -> Pipeline:
        """Get ready for a member's first call, or its first since anything closed or ended."""
        with _lock:
            self._continue()
            if self._remove_dropped():
                self._begin_sender(Marker.NEW_SENDER, member)
            if not member.resting:  # A later trainer may have the sender by now.
                self._send_config(member)
            self._has_logged = member.has_logged = True
            self._pending_failure = None
            member.accepting = self.pipeline
            return self.pipeline

    def set_config(self, member: Member, config: configs.FlatConfig) -> None:
        """Once others have logged, it waits for the member's next call, which may start anew."""
        with _lock:
            member.config = config
            if self._has_logged or self._has_ended:
                member.accepting = None
            else:
                self._send_config(member)

    def begin_training(self, member: Member) -> None:
        """A `train()` that is not the first becomes a new sender, and supersedes what it redoes."""
        with _lock:
            self._continue()
            # Ranks collect garbage at different times, so each must begin one sender either way.
            dropped = self._remove_dropped()
            if self._has_trained or dropped:
                marker = Marker.NEW_TRAINING if self._has_trained else Marker.NEW_SENDER
                self._begin_sender(marker, member)
            self._has_trained, member.resting = True, False
            self.admit(member)

    def end_training(self, member: Member, failure: str | None) -> None:
        """End the sender with `train()`, unless all went well and another reporter is in use."""
        with _lock:
            member.resting = True
            others = [each for each in self.members if each.has_logged and not each.resting]
            if failure or all(each.is_dropped for each in others):
                self._end(failure)
        if self._has_ended:
            self.pipeline.wait_closed()

    def leave(self, member: Member, failure: str | None) -> None:
        """Close one reporter, and end the sender if no other is in use. Then call `wait`."""
        with _lock:
            self._remove(member)
            if not self.members:
                _open.remove(self)
            if self._has_logged and not member.has_logged:
                failure = None
            if all(each.resting for each in self.members):
                self._end(failure or self._pending_failure)
            elif failure:
                self._pending_failure = failure
                self.stop_accepting()

    def wait(self) -> None:
        if self._has_ended:
            self.pipeline.wait_closed()
        else:
            self.pipeline.flush(pipeline.SIDECAR_PATIENCE_SECONDS, consume=False)

    def alerts(self, *, current_only: bool) -> list[wire.FiringAlert]:
        if not self._inbox.is_read:
            self._inbox.is_read = True
            self.pipeline.wake_uploader()
        return self._inbox.read(self.identity.started, current_only=current_only)

    def stop_accepting(self) -> None:
        for member in self.members:
            member.accepting = None

    def successor(self, identity: Identity) -> Identity:
        """`identity` as the process's next sender after this one, whatever the clock says."""
        started = max(time.time(), self.identity.started + 0.001)
        rollbacks = self.identity.rollbacks + self._has_logged
        attempt = identity.attempt
        if identity.default_attempt and self.identity.default_attempt:
            attempt = max(attempt, self.identity.attempt)
        return replace(identity, attempt=attempt, started=started, rollbacks=rollbacks)

    def _end(self, failure: str | None) -> None:
        if self._has_ended and (self._has_failed or not failure):
            return
        self._continue()
        self.stop_accepting()
        self._mark(Marker.SENDER_ENDED, None)
        self.pipeline.begin_close(clean=failure is None, error=failure)
        self._has_ended, self._has_failed = True, failure is not None

    def _continue(self) -> None:
        if self._has_ended:
            self.pipeline.wait_closed()  # It has closed already, unless another thread ended it.
            self.pipeline = self._open_pipeline(self.pipeline.next_seq)
            self._has_ended = False

    def _remove_dropped(self) -> bool:
        """Close the reporters that have logged if all were dropped, as by a notebook's rerun."""
        loggers = [each for each in self.members if each.has_logged]
        if not loggers or not all(each.is_dropped for each in loggers):
            return False
        for each in loggers:
            self._remove(each)
        return True

    def _remove(self, member: Member) -> None:
        member.accepting = None
        self.members.remove(member)
        if not self._has_ended:
            self._mark(Marker.REPORTER_CLOSED, member)

    def _begin_sender(self, marker: Marker, member: Member) -> None:
        """The new sender keeps only the configs of the reporters that are still in use."""
        self._mark(marker, member)
        earlier, self._configs = self._configs, {}
        for each in earlier:
            if each.is_open and not (each.resting or each.is_dropped):
                self._send_config(each)

    def _send_config(self, member: Member) -> None:
        if member.config and self._configs.get(member) is not member.config:
            self._configs[member] = member.config
            merged = configs.merge(list(self._configs.values()))
            self.pipeline.put((None, Marker.CONFIG, merged, time.time(), member.history), 0)

    def _mark(self, marker: Marker, member: Member | None) -> None:
        self.pipeline.put((None, marker, None, time.time(), member and member.history), 0)

    def _open_pipeline(self, first_seq: int) -> Pipeline:
        root, transport = self.destination.spool_root, self.destination.transport()
        translate = self._timeline.translate
        return Pipeline(
            self.identity,
            root,
            transport,
            self.warnings,
            translate,
            first_seq=first_seq,
            is_rolling_back=self._is_rolling_back,
            inbox=self._inbox,
        )

    def _is_rolling_back(self, started: float) -> bool:
        return self._timeline.is_redoing or started != self.identity.started

    def _next_identity(self, new_training: bool) -> Identity:
        """Every rank begins a `train()`, so they agree if each adds one to a default attempt."""
        attempt = self.identity.attempt + (new_training and bool(self.identity.default_attempt))
        self.identity = self.successor(replace(self.identity, attempt=attempt))
        return self.identity


def join(reporter: object, place: Place, destination: Destination, warnings: WarnOnce) -> Member:
    """Add `reporter` to the open sender that it belongs with, or else to a new one."""
    transport = destination.transport()
    key = place.run, place.role, place.rank, transport.url if transport else None
    with _lock:
        sender = _latest.get(key)
        if not (sender and sender.members and place.fits(sender.identity)):
            identity = place.new_sender(destination.spool_root)
            identity = sender.successor(identity) if sender else identity
            sender = _latest[key] = SharedSender(identity, destination, warnings)
            _open.append(sender)
        member = Member(reporter, sender)
        sender.members.append(member)
    _close_all_at_exit()
    return member


def close(errors: Mapping[Member, BaseException | None]) -> None:
    """Close reporters, each with its exception. They wait together, so the waits don't add up."""
    with _lock:
        members = [member for member in errors if member.is_open]
        for member in members:
            # Python 3.12 starts no thread during its exit, so a sender that has ended stays so.
            with contextlib.suppress(RuntimeError):
                member.sender.leave(member, member.failure(errors[member]))
    for sender in {member.sender for member in members}:
        sender.wait()


def close_all() -> None:
    """Close every reporter as the process ends. An exception is not blamed on finished training."""
    members = [member for sender in _open for member in sender.members]
    error = sys.exc_info()[1] or endings.unhandled_error()
    close({member: None if member.resting else error for member in members})


def _close_all_at_exit() -> None:
    global _exit_hook_pid
    if _exit_hook_pid == os.getpid():
        return
    _exit_hook_pid = os.getpid()
    atexit.register(close_all)
    # A child of multiprocessing skips atexit, but runs these finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, close_all, exitpriority=0)


def _disown_all() -> None:
    """Stop a forked child's copies of the reporters, whose threads did not survive the fork."""
    global _lock
    _lock = threading.RLock()
    for sender in _open:
        sender.stop_accepting()
        sender.members.clear()
    _open.clear()
    _latest.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)

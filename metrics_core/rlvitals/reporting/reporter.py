"""The `Reporter`."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rlvitals import configs, wire
from rlvitals.reporting import files, identity, sharing
from rlvitals.reporting.pipeline import Pipeline
from rlvitals.reporting.records import END_OF_STEP, LoggedAverages, LoggedRollouts
from rlvitals.reporting.timeline import Marker
from rlvitals.reporting.timers import PhaseTimers, SecondsByStep
from rlvitals.reporting.values import snapshot, snapshot_stats
from rlvitals.stats import Stats
from rlvitals.warn_once import WarnOnce

if TYPE_CHECKING:
    from rlvitals.rollouts import Rollouts
    from rlvitals.rollouts.pieces import PieceDecoder

_ENTRY_BYTES = 256
"""Roughly what a call costs in the queue, apart from its statistics."""


class Reporter:
    """Sends one process's statistics to the sidecar, in the background.

    Only the constructor raises, and only `flush` and `close` wait. Each problem is logged once, to
    the logger `rlvitals`. Omitted arguments come from `RLVITALS_*`, then from the launcher.
    Reporters of one run, role and rank that are open together in a process add up.

    Args:
        run: The run's name, the same on every rank and after a restart.
        url: The sidecar. By default, the one on this machine.
        role: A stream with its own ranks and steps, such as trainer, driver or eval.
        rank: This reporter's place among `world_size`.
        world_size: How many reporters of this role have data of their own.
        attempt: Shared by a launch's ranks, and higher for a later launch.
        enabled: False makes every call do nothing, for a rank that repeats another's data.
        token: The sidecar's push token.
        spool_dir: Where records wait until the sidecar has them.
        text: Send the prompts, text and token ids of sampled `Rollouts`. Off by default.
        decode: With `text`, a tokenizer, or a function from a list of token ids to a list of their
            texts. It is used on the reporter's thread, so a tokenizer is copied first.
        config: This launch's settings: a dict, a dataclass, a namespace or the like. It is copied
            now, without its secrets. Only the first and the last rank send it and `tags`.
        tags: Texts to find the run by. Those in `RLVITALS_TAGS` are added.
    """

    def __init__(
        self,
        run: str,
        url: str | None = None,
        *,
        role: str = "trainer",
        rank: int | None = None,
        world_size: int | None = None,
        attempt: int | None = None,
        enabled: bool = True,
        token: str | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
        text: bool | None = None,
        decode: Any = None,
        config: Any = None,
        tags: Iterable[str] = (),
    ) -> None:
        self._warnings = WarnOnce(run)
        self._pid = os.getpid()
        self._member: sharing.Member | None = None
        self._timers: PhaseTimers | None = None
        self._enabled = enabled and identity.enabled_by_environment()
        if not self._enabled:
            return
        if text is not None and not isinstance(text, bool):  # The string "false" would opt in.
            raise TypeError(f"text is {text!r:.60}. Give True or False.")
        self._text = identity.switch("TEXT", default=False) if text is None else text
        self._decoder = _piece_decoder(decode) if self._text and decode is not None else None
        root = Path(spool_dir or identity.setting("SPOOL_DIR") or files.default_root())
        destination = sharing.Destination(
            url or identity.setting("URL"),
            token or identity.setting("TOKEN"),
            root.expanduser().absolute(),  # The trainer may change its directory later.
            offline=identity.switch("OFFLINE", default=False),
        )
        place = identity.resolve(run, role, rank, world_size, attempt)
        self._member = sharing.join(self, place, destination, self._warnings)
        self._warnings = self._member.sender.warnings
        self._reset_timers()
        self._record_config(config, tags)

    def log(
        self,
        step: int,
        stats: Stats | Rollouts | Mapping[str, Any],
        slice: Mapping[str, Any] | None = None,
    ) -> None:
        """Add statistics to a step. Calls for the same step are pooled.

        Args:
            step: The trainer's own counter.
            stats: A `Stats`, or a dict of numbers, summaries or statistics in the push format.
                Of a `Rollouts`, a bounded sample is sent.
            slice: Labels for all of these observations, such as `{"env": "math"}`.
        """
        member = self._member
        pipeline = (member and member.accepting) or self._admit()
        if not (member and pipeline):
            return
        if type(stats) is dict or not _is_rollouts(stats):
            copy, size = snapshot_stats(stats)
            if type(stats) is LoggedAverages and type(copy) is dict:
                copy = LoggedAverages(copy)
            entry = snapshot(step), copy, snapshot(slice), time.time(), member.history
            pipeline.put(entry, _ENTRY_BYTES + size)
            return
        logged = LoggedRollouts(stats, self._text, self._decoder)
        try:
            pipeline.put_rollouts(
                (snapshot(step), logged, snapshot(slice), time.time(), member.history)
            )
        except Exception as error:  # The first starts threads, which can fail.
            self._warnings.warn("bad rollouts", f"dropped rollouts: {error!r}")

    @contextmanager
    def timer(self, step: int, phase: str) -> Iterator[None]:
        """Time a block as `seconds/PHASE`, without waiting for the device.

        A step's times are added up and sent at `end_step`, with the whole as `seconds/step`.
        A timer leaves out the time of the timers inside it, unless its phase is "step".
        """
        if not (self._timers and self._pid == os.getpid()):
            yield
            return
        self._log_seconds(self._timers.take_overdue())
        with self._timers.timing(step, phase):
            yield

    def end_step(self, step: int) -> None:
        """Say that this rank has finished `step`, and all earlier ones."""
        if self._timers and self._pid == os.getpid():
            self._log_seconds(self._timers.end_step(step))
        member = self._member
        pipeline = (member and member.accepting) or self._admit()
        if member and pipeline:
            entry = snapshot(step), END_OF_STEP, None, time.time(), member.history
            pipeline.put(entry, _ENTRY_BYTES)

    def checkpoint(self, step: int, path: str | os.PathLike[str]) -> None:
        """Record a saved checkpoint, so that an alert can name the last one before its trouble.

        One rank's call is enough. Nothing reads `path`, so it may be remote.

        Args:
            step: The last step whose update the checkpoint holds.
        """
        self._note_checkpoint(step, path, deleted=False)

    def alerts(self) -> list[dict[str, Any]]:
        """This launch's firing alerts, of every role, as the sidecar's replies last gave them.

        It never waits, so ranks may differ. To act on alerts together, use a `Guard`.
        """
        return [msgspec.to_builtins(alert) for alert in self._alerts(current_only=False)]

    def flush(self, timeout: float | None = 10.0) -> bool:
        """Wait up to `timeout` seconds for the sidecar to store all that was logged so far.

        Rollouts get up to 3 s of that, and never change the result.

        Returns:
            False if records are still waiting or don't count, or if some were refused or dropped
            since the last call.
        """
        if self._member is None or self._pid != os.getpid():
            return True
        if self._timers:
            self._log_seconds(self._timers.take_ended())
        return self._member.sender.pipeline.flush(math.inf if timeout is None else timeout)

    def close(self) -> None:
        """Deliver what is left and end. It waits at most 2 s for a sidecar that doesn't answer.

        While an exception is under way, as in a `finally`, the run ends with that exception.
        """
        self._close(sys.exc_info()[1])

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def __copy__(self, _memo: object = None) -> Reporter:
        """A copy of a trainer goes on reporting to the same run."""
        return self

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a trainer, as for a spawned worker, gives a reporter that sends nothing."""
        return self.__dict__ | {"_member": None, "_decoder": None, "_timers": None}

    def _reset_timers(self) -> None:
        """Forget what has been timed and not sent."""
        self._timers = PhaseTimers(self._warnings) if self._member else None

    def _log_seconds(self, taken: SecondsByStep) -> None:
        for step, seconds in taken.items():
            self.log(step, seconds)

    def _record_config(self, config: Any, tags: Iterable[str] = ()) -> None:
        """Replace this reporter's config, and add to its tags."""
        member = self._member
        if not (member and member.is_open):
            return
        sender = member.sender
        # Megatron's scripts log from the last rank, and most others from the first.
        if sender.identity.rank not in (0, sender.identity.world_size - 1):
            return
        secrets = [sender.destination.token or ""]
        given, problems = configs.flatten(config, tags, secrets)
        ambient, more = configs.flatten(None, (identity.setting("TAGS") or "").split(","), secrets)
        for problem in problems + more:
            self._warnings.warn("config", problem, problem)
        earlier = configs.FlatConfig(tags=member.config.tags if member.config else [])
        merged = configs.merge([earlier, given, ambient])
        if merged and merged != member.config:
            sender.set_config(member, merged)

    def _note_checkpoint(self, step: int, path: str | os.PathLike[str], *, deleted: bool) -> None:
        member = self._member
        pipeline = (member and member.accepting) or self._admit()
        if member and pipeline:
            entry = snapshot(step), Marker.CHECKPOINT, (path, deleted), time.time(), member.history
            pipeline.put(entry, 0)

    def _alerts(self, *, current_only: bool) -> list[wire.FiringAlert]:
        if self._member is None or self._pid != os.getpid():
            return []
        return self._member.sender.alerts(current_only=current_only)

    def _close(self, error: BaseException | None) -> None:
        if self._timers and self._pid == os.getpid():
            self._log_seconds(self._timers.take(math.inf))
        if self._member:
            sharing.close({self._member: error})

    def _admit(self) -> Pipeline | None:
        """The pipeline for a call that found none ready, or None if the call is to be ignored."""
        member = self._member
        if member and member.is_open:
            try:
                return member.sender.admit(member)
            except Exception as error:
                self._warnings.lose("continuing", f"ignored a call that it can't send: {error!r}")
        elif member and self._pid == os.getpid():
            self._warnings.lose("closed", "ignored a call made after close(). Make a new Reporter.")
        elif self._enabled:
            self._warnings.warn(
                "copy", "ignored a call in a forked child or after pickling. Make a Reporter there."
            )
        return None


def _is_rollouts(value: object) -> bool:
    """A reporter loads NumPy only for a caller who has made a `Rollouts`, or asked for text."""
    return isinstance(value, getattr(sys.modules.get("rlvitals.rollouts"), "Rollouts", ()))


def _piece_decoder(decode: Any) -> PieceDecoder:
    from rlvitals.rollouts.pieces import PieceDecoder

    return PieceDecoder(decode)

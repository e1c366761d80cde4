"""The `Reporter`, and how it ends with its process."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlvitals.reporting import files, identity
from rlvitals.reporting.pipeline import Pipeline
from rlvitals.reporting.records import END_OF_STEP
from rlvitals.reporting.transport import Transport
from rlvitals.reporting.values import snapshot, snapshot_stats
from rlvitals.stats import Stats
from rlvitals.warn_once import WarnOnce

_ENTRY_BYTES = 256
"""Roughly what a call costs in the queue, apart from its statistics."""

_open_reporters: set[Reporter] = set()
_exit_hook_pid: int | None = None


class Reporter:
    """Sends one process's statistics to the sidecar, in the background.

    Only the constructor raises, and only `flush` and `close` wait. Each problem is logged once, to
    the logger `rlvitals`. Omitted arguments come from `RLVITALS_*`, then from the launcher.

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
    ) -> None:
        self._warnings = WarnOnce(run)
        self._pid = os.getpid()
        # Python keeps the last unhandled exception. One from before now is not this run's end.
        self._earlier_error = _unhandled_error()
        self._pipeline: Pipeline | None = None
        # The same pipeline while calls are accepted: None after `close`, and in a forked child.
        self._accepting: Pipeline | None = None
        self._enabled = enabled and identity.enabled_by_environment()
        if not self._enabled:
            return
        transport = Transport(url or identity.setting("URL"), token or identity.setting("TOKEN"))
        root = Path(spool_dir or identity.setting("SPOOL_DIR") or files.default_root())
        root = root.expanduser().absolute()  # The trainer may change its directory later.
        sender = identity.resolve(run, role, rank, world_size, attempt, root)
        self._pipeline = self._accepting = Pipeline(sender, root, transport, self._warnings)
        _open_reporters.add(self)
        _close_all_at_exit()

    def log(
        self,
        step: int,
        stats: Stats | Mapping[str, Any],
        slice: Mapping[str, Any] | None = None,
    ) -> None:
        """Add statistics to a step. Calls for the same step are pooled.

        Args:
            step: The trainer's own counter.
            stats: A `Stats`, or a dict of numbers, summaries or statistics in the push format.
            slice: Labels for all of these observations, such as `{"env": "math"}`.
        """
        pipeline = self._accepting
        if pipeline is None:
            return self._warn_ignored()
        copy, size = snapshot_stats(stats)
        entry = snapshot(step), copy, snapshot(slice), time.time()
        return pipeline.put(entry, _ENTRY_BYTES + size)

    def end_step(self, step: int) -> None:
        """Say that this rank has finished `step`, and all earlier ones."""
        pipeline = self._accepting
        if pipeline is None:
            return self._warn_ignored()
        return pipeline.put((snapshot(step), END_OF_STEP, None, time.time()), _ENTRY_BYTES)

    def flush(self, timeout: float | None = 10.0) -> bool:
        """Wait up to `timeout` seconds for the sidecar to store all that was logged so far.

        Returns:
            False if records are still waiting, or some were refused or dropped since the last call.
        """
        if self._pipeline is None or self._pid != os.getpid():
            return True
        return self._pipeline.flush(math.inf if timeout is None else timeout)

    def close(self) -> None:
        """Deliver what is left and end. It waits at most 2 s for a sidecar that doesn't answer.

        While an exception is under way, as in a `finally`, the sidecar is not told of a clean end.
        """
        _close([self], sys.exc_info()[1])

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _close([self], error)

    def __copy__(self, _memo: object = None) -> Reporter:
        """A copy of a trainer goes on reporting to the same run."""
        return self

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a trainer, as for a spawned worker, gives a reporter that sends nothing."""
        return self.__dict__ | dict.fromkeys(("_pipeline", "_accepting", "_earlier_error"))

    def _warn_ignored(self) -> None:
        if not self._enabled:
            return
        if self._pipeline and self._pid == os.getpid():
            self._warnings.lose("closed", "ignored a call made after close(). Make a new Reporter.")
        else:
            self._warnings.warn(
                "copy", "ignored a call in a forked child or after pickling. Make a Reporter there."
            )


def _close(reporters: list[Reporter], error: BaseException | None) -> None:
    """Close reporters concurrently, so that their waits don't add up."""
    pipelines = []
    for reporter in reporters:
        pipeline, reporter._accepting = reporter._accepting, None
        _open_reporters.discard(reporter)
        if pipeline and reporter._pid == os.getpid():
            pipeline.begin_close(clean=error is reporter._earlier_error or _is_normal_end(error))
            pipelines.append(pipeline)
    for pipeline in pipelines:
        pipeline.wait_closed()


def _is_normal_end(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0)
    return error is None or isinstance(error, KeyboardInterrupt | GeneratorExit)


def _unhandled_error() -> BaseException | None:
    """The exception whose traceback Python last printed. None at a prompt, which goes on."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _close_all() -> None:
    _close(list(_open_reporters), sys.exc_info()[1] or _unhandled_error())


def _close_all_at_exit() -> None:
    global _exit_hook_pid
    if _exit_hook_pid == os.getpid():
        return
    _exit_hook_pid = os.getpid()
    atexit.register(_close_all)
    # A child of multiprocessing skips atexit, but runs these finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close_all, exitpriority=0)


def _disown_all() -> None:
    """Stop a forked child's copies of the reporters, whose threads did not survive the fork."""
    for reporter in _open_reporters:
        reporter._accepting = None
    _open_reporters.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)

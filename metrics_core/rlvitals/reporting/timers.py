"""Wall time for each phase of a step, added up so that a rank sends one value for each."""

import operator
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from rlvitals.phases import SECONDS_PREFIX, STEP_SECONDS, is_occasional
from rlvitals.reporting.values import check_name
from rlvitals.warn_once import WarnOnce
from rlvitals.wire import MAX_NAME_LENGTH

_MAX_HELD_STEPS = 64

SecondsByStep = dict[int, dict[str, float]]


@dataclass(eq=False)
class _OpenTimer:
    """`inner` is the seconds that other timers have taken inside it."""

    step: int
    metric: str
    owner: object
    began: float
    inner: float = 0.0


class PhaseTimers:
    """One reporter's timers. It holds each step's sums until they are taken."""

    def __init__(self, warnings: WarnOnce) -> None:
        self._warnings = warnings
        self._lock = threading.RLock()  # A signal handler may close the reporter.
        self._open: dict[object, list[_OpenTimer]] = {}
        self._held: SecondsByStep = {}
        self._first_began: dict[int, float] = {}
        self._last_ended: int | None = None
        self._next_began = 0.0
        self._is_used = False

    @contextmanager
    def timing(self, step: Any, phase: Any) -> Iterator[None]:
        timer = self._start(step, phase)
        try:
            yield
        finally:
            if timer:
                self._stop(timer)

    def end_step(self, step: Any) -> SecondsByStep:
        """Take the sums of this step and of earlier ones. This step's gain its whole time."""
        if not self._is_used or (number := _on_host(step)) is None:
            return {}
        with self._lock:
            now, previous = perf_counter(), self._last_ended
            if number in self._held:
                follows = previous == number - 1
                began = self._next_began if follows else self._first_began.get(number, now)
                if number != previous:  # A step that is ended twice has its whole time already.
                    self._held[number].setdefault(STEP_SECONDS, max(0.0, now - began))
            self._last_ended, self._next_began = number, now
            return self.take(up_to=max(number, previous or 0))

    def take_ended(self) -> SecondsByStep:
        """What was timed for steps after their end. An open step's sums may still grow."""
        return {} if self._last_ended is None else self.take(self._last_ended)

    def take_overdue(self) -> SecondsByStep:
        """The oldest sums of a loop that never ends its steps."""
        with self._lock:
            return self.take(min(self._held)) if len(self._held) > _MAX_HELD_STEPS else {}

    def take(self, up_to: float) -> SecondsByStep:
        with self._lock:
            steps = sorted(step for step in self._held if step <= up_to)
            for step in steps:
                self._first_began.pop(step, None)
            return {step: self._held.pop(step) for step in steps}

    def _start(self, step: Any, phase: Any) -> _OpenTimer | None:
        try:
            if (number := _on_host(step)) is None:
                raise ValueError("its step must be a whole number from 0 up, and not on a device.")
            name = check_name("its phase", phase, MAX_NAME_LENGTH - len(SECONDS_PREFIX))
        except ValueError as error:
            self._warnings.lose("bad timer", f"ignored a timer: {error}")
            return None
        self._is_used = True
        timer = _OpenTimer(number, SECONDS_PREFIX + name, _thread_or_task(), perf_counter())
        if timer.metric != STEP_SECONDS:
            with self._lock:
                self._open.setdefault(timer.owner, []).append(timer)
        return timer

    def _stop(self, timer: _OpenTimer) -> None:
        elapsed = perf_counter() - timer.began
        with self._lock:
            if timer.metric != STEP_SECONDS:
                nested = self._open[timer.owner]
                if place := nested.index(timer):
                    nested[place - 1].inner += elapsed
                nested.remove(timer)
                if not nested:
                    del self._open[timer.owner]
            own = max(0.0, elapsed - timer.inner)
            sums = self._held.setdefault(timer.step, {})
            sums[timer.metric] = sums.get(timer.metric, 0.0) + own
            first = self._first_began.get(timer.step, timer.began)
            self._first_began[timer.step] = min(first, timer.began)
            if timer.step == self._last_ended and is_occasional(timer.metric):
                self._next_began += own  # A save after `end_step` is no part of the next step.


def _on_host(step: Any) -> int | None:
    """None for what is no step, and for a tensor that could be read only by waiting for it."""
    try:
        if getattr(getattr(step, "device", None), "type", "cpu") != "cpu":
            return None
        number = int(step) if isinstance(step, float) and step.is_integer() else step
        return operator.index(number) if number >= 0 else None
    except Exception:
        return None


def _thread_or_task() -> object:
    """Timers nest only within one of these. Those of two run side by side."""
    try:
        return sys.modules["asyncio"].current_task() or threading.get_ident()
    except (KeyError, AttributeError, RuntimeError):
        return threading.get_ident()

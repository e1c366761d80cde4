"""The step of each dict that Transformers prints, which only its progress bar shows.

To print a dict, the bar is wiped with spaces and then drawn again, so every dict has a *wipe* at
its step. Bars go to stderr and dicts to stdout. In a file, stdout is usually buffered, so that
dicts appear in batches, long after their wipes. They keep their order, so the two can be paired.
"""

import re
from collections import deque
from dataclasses import dataclass, field, replace

# The trainer's bars have no title, unlike those that load a model or map a data set.
_BAR = re.compile(r"(?:^|[\])]:?)\s*\d{1,3}%\|[^|]*\| *(\d{1,18})/(\d{1,18}) \[")
_SLOW_RATE = re.compile(r"\ds/it| [0-4]\.\d+it/s")
_MIN_WIPE_WIDTH = 20


@dataclass
class Position:
    """Where a bar stood."""

    step: int
    total: int
    may_lag: bool
    """A fast bar is not drawn at every step, so only its drawing after a wipe is sure."""


@dataclass
class _Wipe:
    """A wipe whose bars have not all been drawn again. An evaluation has a second bar."""

    position: Position
    bars: int = 1
    redrawn: list[Position] = field(default_factory=list)
    is_paired: bool = False


class ProgressBars:
    """Follows a log's lines, and gives each dict its position.

    A position is final once the lines up to the next dict have been seen.
    """

    def __init__(self) -> None:
        self._latest: Position | None = None
        self._by_total: dict[int, Position] = {}
        self._started: set[int] = set()
        self._last_started = self._training_total = -1
        self._has_moved = self._after_bar = self._has_wipes = self._is_buffered = False
        self._evaluation_is_open = False
        self._wipe: _Wipe | None = None
        self._unpaired: dict[bool, deque[Position]] = {False: deque(), True: deque()}
        """The wipes that await a training dict (False), and an evaluation's (True)."""

    def see(self, line: str) -> None:
        """Take note of a line that is no dict, or of the text before a dict."""
        if "%|" in line and (bar := _BAR.search(line)):
            may_lag = not _SLOW_RATE.search(line, bar.end())
            self._see_bar(Position(int(bar[1]), int(bar[2]), may_lag))
            self._after_bar = True
        elif not line.strip("\n"):
            self._after_bar = True
        elif not line.isspace():
            self._after_bar = False
        elif self._after_bar and len(line) > _MIN_WIPE_WIDTH:
            self._see_wipe()

    def position(self, *, is_evaluation: bool, starts_batch: bool) -> Position | None:
        """The position of the dict that comes now, or None if the bars don't tell."""
        unpaired, wipe = self._unpaired[is_evaluation], self._wipe
        has_moved, self._has_moved = self._has_moved, False
        if not self._has_wipes:
            # Some tools that save a terminal's output keep only the bar before each dict.
            if is_evaluation:
                return self._by_total.get(self._training_total)
            if not (self._latest and has_moved):
                return None
            self._training_total = self._latest.total
            return replace(self._latest, may_lag=False)
        if wipe and (wipe.is_paired or (wipe.bars > 1) != is_evaluation):
            wipe = None
        self._is_buffered = self._is_buffered or starts_batch or not wipe
        if self._is_buffered and unpaired:
            position = unpaired.popleft()
            # Without the launch's start, there may be dicts here whose wipes are not.
            return position if position.total in self._started else None
        if not wipe or (self._is_buffered and wipe.position.total not in self._started):
            return None
        unpaired.clear()  # Other text was printed at those wipes.
        wipe.is_paired = True
        return wipe.position

    def _see_wipe(self) -> None:
        if self._evaluation_is_open:
            self._evaluation_is_open = False  # This wipe only takes its bar away.
        elif self._wipe and not self._wipe.redrawn:
            self._wipe.bars += 1
            training = self._by_total.get(self._training_total, self._wipe.position)
            self._wipe.position = replace(training, may_lag=True)
        elif self._latest:
            self._wipe, self._has_wipes = _Wipe(replace(self._latest)), True

    def _see_bar(self, bar: Position) -> None:
        if bar.step == 0 and not (self._wipe and self._wipe.bars > 1):
            self._wipe, self._last_started, self._evaluation_is_open = None, bar.total, False
            self._started.add(bar.total)
            if bar.total == self._training_total:
                self._forget_launch()
        elif wipe := self._wipe:
            wipe.redrawn.append(bar)
            if len(wipe.redrawn) >= wipe.bars:
                self._end_wipe(wipe)
        self._latest, self._by_total[bar.total], self._has_moved = bar, bar, True

    def _end_wipe(self, wipe: _Wipe) -> None:
        self._wipe, self._evaluation_is_open = None, wipe.bars > 1
        # An evaluation's bar is the one that started last, and by now it is full.
        bar = min(wipe.redrawn, key=lambda bar: (bar.total == self._last_started, bar.step))
        position = wipe.position
        if not position.may_lag and (position.step, position.total) != (bar.step, bar.total):
            return  # Nothing was drawn again, so some other bar was taken away.
        position.step, position.total, position.may_lag = bar.step, bar.total, False
        if bar.total != self._training_total and not wipe.is_paired:
            self._forget_launch()
        self._training_total = bar.total
        if not wipe.is_paired:
            self._unpaired[wipe.bars > 1].append(position)

    def _forget_launch(self) -> None:
        """A killed launch never prints the dicts that it had buffered."""
        for unpaired in self._unpaired.values():
            unpaired.clear()
        self._is_buffered = False

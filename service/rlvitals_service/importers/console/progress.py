"""The step of each dict that Transformers prints, which only its progress bar shows.

To print a dict, the bar is wiped with spaces and then drawn again, so every dict has a *wipe* at
its step. Bars go to stderr and dicts to stdout. In a file, stdout is usually buffered, so that
dicts appear in batches, long after their wipes. They keep their order, so the two can be paired.
"""

import re
from collections import deque
from dataclasses import dataclass

# The trainer's bars have no title, unlike those that load a model or map a data set.
_BAR = re.compile(
    r"(?:^|[\])]:?)\s*\d{1,3}%\|[^|]*\| *(\d{1,18})/(\d{1,18}) \[(?:[^\]]*?(\d+)\.\d+it/s)?"
)
_MIN_WIPE_WIDTH = 20
_STEPS_PER_SECOND_ALL_DRAWN = 5


@dataclass
class Position:
    """Where a bar stood."""

    step: int
    total: int
    may_lag: bool = False
    """A fast bar skips steps, so that only its drawing after a wipe is sure."""


class ProgressBars:
    """Follows a log's lines, and gives each dict its position."""

    def __init__(self) -> None:
        self._latest: Position | None = None
        self._training: Position | None = None
        self._has_moved = False
        self._after_bar = False
        self._wipe: Position | None = None
        self._wipe_is_adjacent = False
        self._evaluated_at: int | None = None
        self._unpaired: dict[bool, deque[Position]] = {False: deque(), True: deque()}
        """The wipes that await a training dict (False), and an evaluation's (True)."""
        self._saw_start = False
        self._is_buffered = False

    def see(self, line: str) -> None:
        """Take note of a line that is no dict, or of the text before a dict."""
        if "%|" in line and (bar := _BAR.search(line)):
            is_fast = int(bar[3] or 0) >= _STEPS_PER_SECOND_ALL_DRAWN
            self._see_bar(Position(int(bar[1]), int(bar[2]), is_fast))
            self._after_bar, self._wipe_is_adjacent = True, False
        elif not line.strip("\n"):
            self._after_bar = True
        elif not line.isspace():
            self._after_bar = self._wipe_is_adjacent = False
        elif self._after_bar and len(line) > _MIN_WIPE_WIDTH:
            self._see_wipe()

    def position(self, *, is_evaluation: bool, is_alone: bool) -> Position | None:
        """The position of the dict that comes now, or None if the bars don't tell.

        Args:
            is_alone: The next line is no dict, so this one does not start a batch.
        """
        unpaired = self._unpaired[is_evaluation]
        is_adjacent, self._wipe_is_adjacent = self._wipe_is_adjacent, False
        has_moved, self._has_moved = self._has_moved, False
        if is_adjacent and is_alone and not self._is_buffered:
            unpaired.clear()
            return self._wipe
        if unpaired:
            self._is_buffered = True
            # Without the launch's start, earlier dicts may be here whose wipes are not.
            return unpaired.popleft() if self._saw_start else None
        # Some tools that save a terminal's output keep only the bar before each dict.
        if self._wipe is None and is_alone and has_moved:
            return self._training if is_evaluation else self._latest
        return None

    def _see_bar(self, bar: Position) -> None:
        if self._wipe and self._wipe.may_lag and bar.total == self._wipe.total:
            self._wipe.step, self._wipe.may_lag = max(self._wipe.step, bar.step), False
        training = self._training
        if training is None or bar.total == training.total:
            if bar.step == 0 and (training is None or training.step > 0):
                self._start_launch()
            self._training = bar
        elif bar.step == 0 and self._wipe is None and training.step == training.total:
            # That was some other loop, before training.
            self._start_launch()
            self._training = bar
        self._latest, self._has_moved = bar, True

    def _see_wipe(self) -> None:
        latest, training = self._latest, self._training
        if latest is None or training is None:
            return
        # An evaluation has a bar of its own, which is full by the time that its dict is printed.
        is_evaluation = latest.total != training.total
        if is_evaluation and latest.step < latest.total and not latest.may_lag:
            self._start_launch()
            self._training, training, is_evaluation = latest, latest, False
        self._wipe_is_adjacent = True
        self._wipe = Position(training.step, training.total, training.may_lag)
        unpaired = self._unpaired[is_evaluation]
        is_repeat = bool(unpaired) and unpaired[-1].step == training.step
        # Wipes after an evaluation's only put its bar away.
        if not is_repeat and self._evaluated_at != training.step:
            unpaired.append(self._wipe)
        if is_evaluation:
            self._evaluated_at = training.step

    def _start_launch(self) -> None:
        """A killed launch never prints the dicts that it had buffered."""
        for unpaired in self._unpaired.values():
            unpaired.clear()
        self._saw_start, self._is_buffered = True, False
        self._wipe = self._evaluated_at = None

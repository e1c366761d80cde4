"""What a simulated job really computed, and how much of it has reached the sidecar.

Nothing here looks at an attempt, a start time or a `seq`, which are all that the sidecar has.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import inf


@dataclass(eq=False)
class Stretch:
    """Training from a launch or a rollback until the next one.

    Attributes:
        first: The step at which it began.
        counts: The number of observations at each step, over all ranks. `sums` has their sum.
        finished: The steps that every rank finished.
        known_from: The lowest step whose end, on any rank, has reached the sidecar.
        doubted: Ranges of steps that need not end complete, such as those around a lost record.
    """

    first: int
    is_rollback: bool = False
    counts: Counter = field(default_factory=Counter)
    sums: Counter = field(default_factory=Counter)
    finished: set = field(default_factory=set)
    known_from: float = inf
    doubted: list = field(default_factory=list)

    def observe(self, step, value):
        self.counts[step] += 1
        self.sums[step] += value


def check_complete_steps(stretches, points):
    """A complete step holds exactly what the latest stretch known to have redone it computed."""
    for point in points:
        step = point["step"]
        if point["state"] != "complete" or _is_undetected_rollback(stretches, step):
            continue
        known = [each for each in stretches if each.known_from <= step]
        assert known, f"step {step} is complete, but no rank is known to have ended it"
        assert step in known[-1].finished, f"step {step} is complete, but was undone or unfinished"
        shown, true = (point["count"], point["sum"]), (known[-1].counts[step], known[-1].sums[step])
        assert shown == true, f"step {step} is complete with (count, sum) {shown}, and not {true}"


def check_whole_steps_are_complete(stretches, points):
    """Once all that will ever arrive has done so, a step that lost nothing is complete."""
    states = {point["step"]: point["state"] for point in points}
    for index, stretch in enumerate(stretches):
        undone_from = min((later.first for later in stretches[index + 1 :]), default=inf)
        for step in sorted(stretch.finished):
            if step < undone_from and not any(step in steps for steps in stretch.doubted):
                state = states.get(step, "missing")
                assert state == "complete", f"step {step} lost nothing, but is {state}"


def _is_undetected_rollback(stretches, step):
    """The first step that a process redoes passes for an amendment, until it ends the second."""
    return any(each.is_rollback and each.first == step < each.known_from for each in stretches)

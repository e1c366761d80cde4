"""Running sums that become Prometheus counters: of one metric, and of a stream's slices."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from rlvitals.catalog import HEADLINE
from rlvitals.summary import Summary, merge

SLICED_METRICS = (*HEADLINE, "reward")
MAX_LABELS = 8
MAX_SLICES_PER_LABEL = 64
OTHER_SLICES = "(other)"
"""The slice that pools a label's values for which there is no room."""
IDLE_STEPS = 50
"""How long a label or a slice must be absent before a new one may take its place.

It is below `MAX_SLICES_PER_LABEL`, so a label with a new value at every step always has room.
"""

# A float has 16 digits, so only four are left of a sum that is added to one this much larger.
_HUGE = 1e12
# A larger sum is counted as non-finite, because a few would make a counter infinite for good.
_LARGEST_SUM = 1e290


class Tally(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One metric's sums over all closed steps, superseded ones too.

    Prometheus takes any fall of a counter for a restart from zero. So the positive and the negative
    sums are kept apart, both as magnitudes. Fields are stored by position: add new ones at the end.

    One huge value would freeze a sum, because 3e19 + 1.5 is 3e19. So a step whose mean is huge
    beside the earlier ones waits for the next. If that is huge too, both are added. If not, it was
    a spike, and is left out. Should the sums freeze all the same, they restart from zero.

    Attributes:
        outsized: The number of observations in the spikes that were left out.
        waiting: The count and the sum of a huge step that waits for the next.
    """

    count: float = 0.0
    nonfinite: float = 0.0
    positive: float = 0.0
    negative: float = 0.0
    outsized: float = 0.0
    waiting: tuple[int, float] | None = None

    def add(self, summary: Summary) -> None:
        self.nonfinite += summary.nonfinite
        count, total = summary.count, summary.sum
        if not abs(total) < _LARGEST_SUM:
            self.nonfinite += count
            return
        if not count:
            return
        usual = (self.positive + self.negative) / self.count if self.count else 0.0
        is_huge = abs(total) / count > _HUGE * max(usual, 1.0)
        waiting, self.waiting = self.waiting, None
        if is_huge and not waiting:
            self.waiting = (count, total)
            return
        if waiting and is_huge:
            self._accumulate(*waiting)
        elif waiting:
            self.outsized += waiting[0]
        self._accumulate(count, total)

    def _accumulate(self, count: int, total: float) -> None:
        # Below 1, a sum may be rounding noise, which must not restart counters of an ordinary size.
        if total and max(self.positive, self.negative) > _HUGE * max(abs(total), 1.0):
            self.count = self.positive = self.negative = 0.0
        self.count += count
        if total >= 0:
            self.positive += total
        else:
            self.negative -= total


class SliceTallies(msgspec.Struct, array_like=True):
    """One slice's tallies by metric, and the `SliceTotals.steps` at which it was last seen."""

    seen: int = 0
    metrics: dict[str, Tally] = {}


class LabelTallies(msgspec.Struct, array_like=True):
    """One label's slices.

    Attributes:
        seen: The `SliceTotals.steps` at which it was last seen.
        slices: By value.
        other: The tallies of `OTHER_SLICES`, by metric.
    """

    seen: int = 0
    slices: dict[str, SliceTallies] = {}
    other: dict[str, Tally] = {}


class SliceTotals(msgspec.Struct, array_like=True):
    """The tallies of a stream's slices, within the limits above.

    Each label has its own room, so one that grows for ever takes nothing from a steady one.

    Attributes:
        steps: How many sliced steps and amendments were added. Unlike a step's number, it never
            jumps or goes back.
    """

    steps: int = 0
    labels: dict[str, LabelTallies] = {}

    def add(self, stats: Mapping[str, Summary]) -> None:
        breakdowns = [
            (metric, label, parts)
            for metric in SLICED_METRICS
            if metric in stats
            for label, parts in (stats[metric].by or {}).items()
        ]
        self.steps += bool(breakdowns)
        # Mark what is known first, so that nothing in this step loses its place to a newcomer.
        for _, label, parts in breakdowns:
            if known := self.labels.get(label):
                known.seen = self.steps
                for value in parts.keys() & known.slices.keys():
                    known.slices[value].seen = self.steps
        for metric, label, parts in breakdowns:
            if label not in self.labels and _make_room(self.labels, MAX_LABELS, self.steps):
                self.labels[label] = LabelTallies(self.steps)
            if label in self.labels:
                self._add_parts(self.labels[label], metric, parts)

    def _add_parts(self, label: LabelTallies, metric: str, parts: Mapping[str, Summary]) -> None:
        has_room, excess = True, []
        for value, part in parts.items():
            if has_room and value not in label.slices and value != OTHER_SLICES:
                has_room = _make_room(label.slices, MAX_SLICES_PER_LABEL, self.steps)
                if has_room:
                    label.slices[value] = SliceTallies(self.steps)
            if value in label.slices:
                label.slices[value].metrics.setdefault(metric, Tally()).add(part)
            else:
                excess.append(part)
        if excess:
            label.other.setdefault(metric, Tally()).add(merge(excess))


_Entry = TypeVar("_Entry", SliceTallies, LabelTallies)


def _make_room(entries: dict[str, _Entry], limit: int, now: int) -> bool:
    """Whether one more fits, after dropping the one that has been idle the longest, if need be."""
    if len(entries) >= limit:
        oldest = min(entries, key=lambda name: entries[name].seen)
        if now - entries[oldest].seen >= IDLE_STEPS:
            del entries[oldest]
    return len(entries) < limit

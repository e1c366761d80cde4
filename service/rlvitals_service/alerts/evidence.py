"""What a rule may read to explain an alert. `snapshot` supplies it from the store."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple, Protocol

from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.state import PooledStep, RoleState

RANK_LABEL = "rank"
STEPS_COMPARED = 5
_LEAST_USUAL_STEPS = 3  # With fewer, a metric has no usual level to be compared with.


class Moments(NamedTuple):
    """A metric's sums over some observations.

    Attributes:
        m2: The sum of squared deviations, as far as the sender gave it.
        highest: The largest observation, or zero if the sender gave none.
    """

    observations: float = 0.0
    total: float = 0.0
    m2: float = 0.0
    nonfinite: float = 0.0
    highest: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / (self.observations or 1.0)

    @property
    def dispersion(self) -> float:
        """The mean square over the squared mean. If one value in n holds the total, it is n."""
        square = self.total * self.total
        return 1 + self.m2 * self.observations / square if square else 1.0


def add_up(parts: Iterable[Moments]) -> Moments:
    """Sum each field, so `m2` holds only the scatter within each part."""
    *sums, highest = zip(Moments(), *parts, strict=True)
    return Moments._make([*map(sum, sums), max(highest)])


ByStep = dict[int, Moments]


class StepReader(Protocol):
    """The stored steps of the role and attempt that an alert is on."""

    def labels(self) -> Iterable[str]:
        """The labels that its metrics are sliced by."""

    def metrics(self) -> Iterable[str]:
        """The names of its metrics."""

    def is_imported_average(self, metric: str) -> bool:
        """Whether it comes from a file that has only a trainer's own average for each step."""

    def read(self, metric: str, by: str | None, first: int, last: int) -> dict[str, ByStep]:
        """A metric at some steps, for each value of a label, or with none under `UNLABELLED`."""

    def read_earlier(self, metric: str, by: str | None, step: int) -> dict[str, ByStep]:
        """The same for one step, which may be an earlier attempt's."""


@dataclass(frozen=True)
class Evidence:
    """The steps that show a change, beside some healthy steps before it.

    Attributes:
        step: The step that is being judged.
        roles: What the rules remember of each of the run's roles.
        first_step: The first step that is read as showing the change.
        baseline_steps: The healthy steps, in order. There are none if it was bad from the start.
        last_step: The last step that shows the change, if that is not `step`.
        alerts: The run's recent alerts that could be its cause, this step's included.
        fired_step: Where its own alert fired, if that was before `step`.
    """

    reader: StepReader
    step: PooledStep
    roles: Mapping[str, RoleState]
    first_step: int
    baseline_steps: Sequence[int] = ()
    last_step: int | None = None
    alerts: Sequence[Alert] = ()
    fired_step: int | None = None

    def by_step(self, metric: str, by: str | None = None) -> dict[str, ByStep]:
        """A metric at each step that shows the change, for each value of `by`."""
        last = self.step.number if self.last_step is None else self.last_step
        return self.reader.read(metric, by, self.first_step, last)

    def during(self, metric: str, by: str | None = None) -> dict[str, Moments]:
        """The same, added up over the steps."""
        return {value: add_up(each.values()) for value, each in self.by_step(metric, by).items()}

    def at_onset(self, metric: str) -> float | None:
        """A metric's mean at the first of those steps."""
        found = self.by_step(metric).get(UNLABELLED, {}).get(self.first_step)
        return found.mean if found else None

    def before(self, metric: str, by: str | None = None) -> dict[str, list[Moments]]:
        """A metric at each of the last healthy steps, for each value of `by`."""
        found: dict[str, list[Moments]] = {}
        for step in self.baseline_steps[-STEPS_COMPARED:]:
            for value, by_step in self.reader.read_earlier(metric, by, step).items():
                if by_step[step].observations:
                    found.setdefault(value, []).append(by_step[step])
        return found

    def baseline(self, metric: str) -> float | None:
        """A metric's median over the last healthy steps. None if there are none."""
        steps = self.before(metric).get(UNLABELLED)
        return median(each.mean for each in steps) if steps else None

    def level(self, metric: str) -> float | None:
        """A metric's mean over the steps that show the change. None if it has no value."""
        now = self.during(metric).get(UNLABELLED)
        return now.mean if now and now.observations else None

    def rise(self, metric: str) -> float | None:
        """How far a metric is above its baseline, or above zero if it has none."""
        level = self.level(metric)
        return None if level is None else level - (self.baseline(metric) or 0.0)

    def times_usual(self, metric: str) -> float | None:
        """A metric as a multiple of its baseline. None unless enough steps give it one."""
        if (level := self.level(metric)) is None:
            return None
        if len(self.before(metric).get(UNLABELLED, ())) < _LEAST_USUAL_STEPS:
            return None
        baseline = self.baseline(metric)
        return level / baseline if baseline and 0 < baseline < math.inf else None

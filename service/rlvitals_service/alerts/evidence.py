"""What a rule may read to explain an alert. `snapshot` supplies it from the store."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts.state import PooledStep, RoleState

RANK_LABEL = "rank"
STEPS_COMPARED = 5


class Moments(NamedTuple):
    """A metric's sums over some observations. `m2` is the sum of squared deviations."""

    observations: float
    total: float
    m2: float
    nonfinite: float

    @property
    def mean(self) -> float:
        return self.total / (self.observations or 1.0)

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.m2) / self.observations


def add_up(parts: Iterable[Moments]) -> Moments:
    """Sum each field, so `m2` holds only the scatter within each part."""
    return Moments(*map(sum, zip(Moments(0, 0, 0, 0), *parts, strict=True)))


class StepReader(Protocol):
    """The stored steps of the role and attempt that an alert is on."""

    def labels(self) -> Iterable[str]:
        """The labels that its metrics are sliced by."""

    def metrics(self) -> Iterable[str]:
        """The names of its metrics."""

    def read(self, metric: str, by: str | None, first: int, last: int) -> dict[str, Moments]:
        """A metric over some steps, for each value of a label, or with none under `UNLABELLED`."""

    def read_earlier(self, metric: str, by: str | None, step: int) -> dict[str, Moments]:
        """The same for one step, which may be an earlier attempt's."""


@dataclass(frozen=True)
class Evidence:
    """The steps that show a change, beside some healthy steps before it.

    Attributes:
        step: Where the alert fires.
        roles: What the rules remember of each of the run's roles.
        first_step: The first step that is read as showing the change.
        baseline_steps: The healthy steps, in order.
    """

    reader: StepReader
    step: PooledStep
    roles: Mapping[str, RoleState]
    first_step: int
    baseline_steps: Sequence[int] = ()

    def during(self, metric: str, by: str | None = None) -> dict[str, Moments]:
        """A metric over the steps that show the change, for each value of `by`."""
        return self.reader.read(metric, by, self.first_step, self.step.number)

    def at_onset(self, metric: str) -> float | None:
        """A metric's mean at the first of those steps."""
        found = self.reader.read(metric, None, self.first_step, self.first_step)
        return found[UNLABELLED].mean if found else None

    def before(
        self, metric: str, by: str | None = None, steps: int = STEPS_COMPARED
    ) -> dict[str, list[float]]:
        """A metric's mean at each of the last healthy steps, for each value of `by`."""
        means: dict[str, list[float]] = {}
        for step in self.baseline_steps[-steps:]:
            for value, moments in self.reader.read_earlier(metric, by, step).items():
                if moments.observations:
                    means.setdefault(value, []).append(moments.mean)
        return means

    def rise(self, metric: str) -> float | None:
        """How far a metric's mean is above its baseline. None if it has no value."""
        now = self.during(metric).get(UNLABELLED)
        return now.mean - self.baseline(metric) if now and now.observations else None

    def baseline(self, metric: str) -> float:
        """A metric's mean over the last healthy steps, or zero if there are none."""
        means = self.before(metric).get(UNLABELLED)
        return sum(means) / len(means) if means else 0.0

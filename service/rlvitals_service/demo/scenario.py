"""The demo's scenario: its size, the faults that it can inject, and the steps that they affect."""

from dataclasses import dataclass
from enum import Enum

RANKS = 2
STEPS = 100
FAULT_STEPS = range(50, 70)


@dataclass(frozen=True)
class Conditions:
    """The circumstances of one rank's step. The defaults are healthy.

    Attributes:
        sampler_temperature: The trainer's is always 1.
        judge_timeouts: The chance that the judge gives no score to a rollout of the task `long`.
    """

    sampler_gets_weights: bool = True
    sampler_temperature: float = 1.0
    judge_timeouts: float = 0.0
    learning_rate_factor: float = 1.0


@dataclass(frozen=True)
class Fault:
    """Conditions that some ranks train under during `FAULT_STEPS`."""

    description: str
    ranks: tuple[int, ...]
    conditions: Conditions

    def at(self, step: int, rank: int) -> Conditions:
        return self.conditions if step in FAULT_STEPS and rank in self.ranks else Conditions()


class FaultName(str, Enum):
    STALE_SAMPLER = "stale-sampler"
    TEMPERATURE = "temperature"
    ENVIRONMENT = "environment"
    LEARNING_RATE = "learning-rate"
    NONE = "none"


_EVERY_RANK = tuple(range(RANKS))
FAULTS: dict[FaultName, Fault | None] = {
    FaultName.STALE_SAMPLER: Fault(
        "rank 1's sampler stops getting new weights", (1,), Conditions(sampler_gets_weights=False)
    ),
    FaultName.TEMPERATURE: Fault(
        "every sampler uses temperature 0.9, and the trainer 1",
        _EVERY_RANK,
        Conditions(sampler_temperature=0.9),
    ),
    FaultName.ENVIRONMENT: Fault(
        "the judge of the task long times out on half of its rollouts",
        _EVERY_RANK,
        Conditions(judge_timeouts=0.5),
    ),
    FaultName.LEARNING_RATE: Fault(
        "the learning rate is 10 times too high", _EVERY_RANK, Conditions(learning_rate_factor=10)
    ),
    FaultName.NONE: None,
}


@dataclass(frozen=True)
class DemoJob:
    """What every rank is told.

    Attributes:
        folder: Scratch space, for the ranks' rendezvous and the spool.
        step_seconds: The least time that a step takes, so that a person can follow.
    """

    run: str
    url: str
    folder: str
    fault: Fault | None
    step_seconds: float

"""The demo's scenario: its size, the faults that it can inject, and the steps that they affect."""

from dataclasses import dataclass
from enum import Enum

RANKS = 2
STEPS = 100
FAULT_STEPS = range(50, 70)
LAUNCH_FAULT_STEPS = range(20)  # The whole of such a run, since only a relaunch would mend it.


@dataclass(frozen=True)
class Conditions:
    """The circumstances of one rank's step. The defaults are healthy.

    Attributes:
        sampler_temperature: The trainer's is always 1.
        top_p: The sampler draws from its likeliest tokens that add up to this. The trainer is not
            told.
        shifts_logp: The sampler's log-probs are stored one token late.
        tool_output_in_mask: A tool writes some words of each response. They stay in the mask, with
            a log-prob of 0.
        judge_timeouts: The chance that the judge gives no score to a rollout of the task `long`.
    """

    sampler_gets_weights: bool = True
    sampler_temperature: float = 1.0
    top_p: float = 1.0
    shifts_logp: bool = False
    tool_output_in_mask: bool = False
    judge_timeouts: float = 0.0
    learning_rate_factor: float = 1.0


@dataclass(frozen=True)
class Fault:
    """Conditions that some ranks train under for some steps."""

    description: str
    ranks: tuple[int, ...]
    conditions: Conditions
    is_from_launch: bool = False

    @property
    def steps(self) -> range:
        return LAUNCH_FAULT_STEPS if self.is_from_launch else FAULT_STEPS

    def at(self, step: int, rank: int) -> Conditions:
        return self.conditions if step in self.steps and rank in self.ranks else Conditions()


class FaultName(str, Enum):
    STALE_SAMPLER = "stale-sampler"
    TEMPERATURE = "temperature"
    ENVIRONMENT = "environment"
    LEARNING_RATE = "learning-rate"
    SHIFT = "shift"
    LAUNCH_TEMPERATURE = "launch-temperature"
    TOP_P = "top-p"
    FILLER = "filler"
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
    FaultName.SHIFT: Fault(
        "the samplers' log-probs are stored one token late",
        _EVERY_RANK,
        Conditions(shifts_logp=True),
        is_from_launch=True,
    ),
    FaultName.LAUNCH_TEMPERATURE: Fault(
        "every sampler uses temperature 0.7, and the trainer 1",
        _EVERY_RANK,
        Conditions(sampler_temperature=0.7),
        is_from_launch=True,
    ),
    FaultName.TOP_P: Fault(
        "every sampler uses top-p 0.9, and the trainer scores the whole vocabulary",
        _EVERY_RANK,
        Conditions(top_p=0.9),
        is_from_launch=True,
    ),
    FaultName.FILLER: Fault(
        "a tool's output is in the loss mask, with a log-prob of 0",
        _EVERY_RANK,
        Conditions(tool_output_in_mask=True),
        is_from_launch=True,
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

    @property
    def steps(self) -> int:
        return LAUNCH_FAULT_STEPS.stop if self.fault and self.fault.is_from_launch else STEPS

"""What the demo runs, and what goes wrong when."""

from dataclasses import dataclass

RANKS = 2
STEPS = 100
FAULT_STEPS = range(50, 70)


@dataclass(frozen=True)
class Conditions:
    """The circumstances of one rank's step. The defaults are healthy."""

    sampler_gets_weights: bool = True


@dataclass(frozen=True)
class Fault:
    """Conditions that some ranks train under during `FAULT_STEPS`."""

    description: str
    ranks: tuple[int, ...]
    conditions: Conditions

    def at(self, step: int, rank: int) -> Conditions:
        return self.conditions if step in FAULT_STEPS and rank in self.ranks else Conditions()


STALE_SAMPLER = Fault(
    "rank 1's sampler stops getting new weights", (1,), Conditions(sampler_gets_weights=False)
)


@dataclass(frozen=True)
class Job:
    """What every rank is told.

    Attributes:
        folder: Scratch space, for the ranks' rendezvous and the spool.
        step_seconds: The least time that a step takes, so that a person can follow.
    """

    run: str
    url: str
    folder: str
    fault: Fault
    step_seconds: float

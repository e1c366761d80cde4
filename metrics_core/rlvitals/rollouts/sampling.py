"""Choosing the few responses of a step that are sent."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlvitals.rollouts.batch import HostBatch
from rlvitals.rollouts.response import Response, total_reward

RESPONSES_PER_STEP = 32
"""The budget of all ranks together."""
RANKS_PER_STEP = 4
"""How many ranks share it, unless they have too few responses."""

_FEWEST_RANDOM = 16
_EXTREMES = {"worst_k3": 4, "best_reward": 2, "worst_reward": 2}


class Turn(NamedTuple):
    """A rank's place in the order in which the ranks supply a step's sample. The first is 0."""

    place: int
    world_size: int

    def ranks(self, logged: int) -> int:
        """How many ranks share the budget, if each has `logged` responses as this one does."""
        return min(self.world_size, max(RANKS_PER_STEP, -(-RESPONSES_PER_STEP // max(logged, 1))))


class Turns:
    """Rotates the ranks from step to step. They agree without talking, from the steps alone."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._first_step: int | None = None
        self._stride = 0

    def at(self, step: int) -> Turn:
        if self._first_step is None:
            self._first_step = step
        # Otherwise, with steps such as 0, 10, 20, some ranks would never have a turn.
        self._stride = math.gcd(self._stride, step - self._first_step)
        advance = RANKS_PER_STEP if self._world_size > RANKS_PER_STEP else 1
        first_rank = step // (self._stride or 1) * advance
        return Turn((self._rank - first_rank) % self._world_size, self._world_size)


@dataclass(eq=False)
class Candidate:
    """A response that may be sent.

    Attributes:
        group: Its group's key, which is never sent.
        context: What the caller gave with its batch.
    """

    response: Response
    group: str | None
    prompt_ids: list[int] | None
    context: Any


class StepSample:
    """One rank's sample of one step, chosen as its micro-batches arrive.

    It keeps only the best few so far for each reason. The random ones are those with the lowest of
    a random number each, which makes them a uniform sample of the whole step.

    Attributes:
        logged: How many responses it has been offered.
    """

    def __init__(self, turn: Turn, generator: random.Random) -> None:
        self.logged = self._sequences = self._sent = 0
        self._turn, self._random = turn, generator
        self._ranked: dict[str, list[tuple[float, Candidate]]] = {}
        self._group_key: str | None = None
        self._group: list[Candidate] = []
        self._group_numbers: dict[str, int] = {}

    @property
    def wants_more(self) -> bool:
        """False once it is not this rank's turn, or its share has been sent."""
        return self._room() > 0

    def add(self, batch: HostBatch, context: Any = None) -> None:
        first_index = self._sequences
        self._sequences += len(batch.counts)
        self.logged += len(batch.rows)
        if not self.wants_more:
            self._ranked, self._group = {}, []
            return
        made: dict[int, Candidate] = {}

        def candidate(row: int) -> Candidate:
            if row not in made:
                response = batch.response(row)
                response.index += first_index
                made[row] = Candidate(response, batch.groups[row], batch.prompt_ids(row), context)
            return made[row]

        k3, rewards = batch.k3(), [total_reward(each) for each in batch.rewards]
        scores: dict[str, list[float | None]] = {
            "random": [self._random.random() for _ in k3],
            "worst_k3": k3,
            "best_reward": rewards,
            "worst_reward": [None if each is None else -each for each in rewards],
        }
        for reason, values in scores.items():
            scored = [(score, row) for row in batch.rows if (score := values[row]) is not None]
            self._keep_highest(reason, scored, candidate)
        if self._turn.place == 0:
            self._add_to_group(batch, candidate)

    def take(self) -> list[Candidate]:
        """The chosen responses, in the order of their logging. Later ones get what room is left."""
        room, ranks = self._room(), self._turn.ranks(self.logged)
        chosen = {
            reason: [each for _, each in self._ranked.get(reason, [])[: -(-count // ranks)]]
            for reason, count in _EXTREMES.items()
        }
        chosen["group"] = self._group
        pool = [each for _, each in self._ranked.get("random", [])]
        if self._sent:
            chosen = {}
        elif self.logged > room:
            # The count must not depend on the values, so overlaps are not made up for.
            room = max(room - sum(map(len, chosen.values())), -(-_FEWEST_RANDOM // ranks))
        reasons: dict[Candidate, list[str]] = {}
        for reason, candidates in ({"random": pool[:room]} | chosen).items():
            for each in candidates:
                reasons.setdefault(each, []).append(reason)
        self._ranked, self._group = {}, []
        self._sent += len(reasons)
        return [
            replace(each, response=self._finished(each, reasons[each]))
            for each in sorted(reasons, key=lambda each: each.response.index)
        ]

    def _room(self) -> int:
        ranks = self._turn.ranks(self.logged)
        share = -(-RESPONSES_PER_STEP // ranks) if self._turn.place < ranks else 0
        return max(share - self._sent, 0)

    def _keep_highest(
        self, reason: str, scored: list[tuple[float, int]], candidate: Callable[[int], Candidate]
    ) -> None:
        """Only the rows that make the list are turned into responses."""
        merged: list[tuple[float, Candidate | int]] = [*self._ranked.get(reason, []), *scored]
        merged.sort(key=lambda each: -each[0])
        self._ranked[reason] = [
            (score, candidate(each) if isinstance(each, int) else each)
            for score, each in merged[: _EXTREMES.get(reason, self._room())]
        ]

    def _add_to_group(self, batch: HostBatch, candidate: Callable[[int], Candidate]) -> None:
        """The group is one from the first micro-batch, so none of its members can have passed."""
        keys = [batch.groups[row] for row in batch.rows if batch.groups[row] is not None]
        if self._group_key is None and keys:
            self._group_key = self._random.choice(keys)
        if self._group_key is not None:
            members = [row for row in batch.rows if batch.groups[row] == self._group_key]
            self._group += map(candidate, members[: RESPONSES_PER_STEP - len(self._group)])

    def _finished(self, candidate: Candidate, reasons: list[str]) -> Response:
        numbers, key = self._group_numbers, candidate.group
        group = None if key is None else numbers.setdefault(key, len(numbers))
        return replace(candidate.response, reasons=tuple(reasons), group=group)

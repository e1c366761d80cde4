"""Choosing the few responses of a step that are sent."""

import math
import random
from dataclasses import dataclass
from operator import itemgetter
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


class Candidate(NamedTuple):
    """A response that may be sent.

    Attributes:
        group: Its group's key, which is never sent.
        context: What the caller gave with its batch.
    """

    response: Response
    group: str | None
    prompt_ids: list[int] | None
    context: Any


@dataclass(eq=False)
class _Row:
    """A response in its batch. Most are soon outranked, so it is copied out as late as possible.

    Attributes:
        source: The batch, or the copy once that has been made.
        first_index: The number of sequences that the step had before this batch.
    """

    source: HostBatch | Candidate
    row: int
    first_index: int
    context: Any

    def copy_out(self) -> Candidate:
        if isinstance(batch := self.source, HostBatch):
            row, response = self.row, batch.response(self.row)
            response.index += self.first_index
            self.source = Candidate(
                response, batch.groups[row], batch.prompt_ids(row), self.context
            )
        assert isinstance(self.source, Candidate)
        return self.source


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
        self._ranked: dict[str, list[tuple[float, _Row]]] = {}
        self._group_key: str | None = None
        self._group: list[_Row] = []
        self._group_numbers: dict[str, int] = {}

    @property
    def wants_more(self) -> bool:
        """False once it is not this rank's turn, or its share has been sent."""
        return self._room() > 0

    def add(self, batch: HostBatch, context: Any = None) -> None:
        """Offer a micro-batch. It may be kept alive until `release_batches` or `take`."""
        first_index = self._sequences
        self._sequences += len(batch.counts)
        self.logged += len(batch.rows)
        if not self.wants_more:
            self._ranked, self._group = {}, []
            return
        rows = [_Row(batch, row, first_index, context) for row in batch.rows]
        k3, rewards = batch.k3(), [total_reward(each) for each in batch.rewards]
        scores: dict[str, list[float | None]] = {
            "random": [self._random.random() for _ in k3],
            "worst_k3": k3,
            "best_reward": rewards,
            "worst_reward": [None if each is None else -each for each in rewards],
        }
        for reason, values in scores.items():
            ranked = self._ranked.setdefault(reason, [])
            ranked += [(score, each) for each in rows if (score := values[each.row]) is not None]
            ranked.sort(key=itemgetter(0), reverse=True)
            del ranked[_EXTREMES.get(reason, self._room()) :]
        if self._turn.place == 0:
            self._add_to_group(batch, rows)

    def release_batches(self) -> None:
        """Copy out the responses that may yet be chosen, so that no batch is kept alive."""
        for each in (*self._group, *[row for rows in self._ranked.values() for _, row in rows]):
            each.copy_out()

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
        reasons: dict[_Row, list[str]] = {}
        for reason, candidates in ({"random": pool[:room]} | chosen).items():
            for each in candidates:
                reasons.setdefault(each, []).append(reason)
        self._ranked, self._group = {}, []
        self._sent += len(reasons)
        in_order = sorted(reasons, key=lambda each: each.first_index + each.row)
        return [self._finished(each.copy_out(), reasons[each]) for each in in_order]

    def _room(self) -> int:
        ranks = self._turn.ranks(self.logged)
        share = -(-RESPONSES_PER_STEP // ranks) if self._turn.place < ranks else 0
        return max(share - self._sent, 0)

    def _add_to_group(self, batch: HostBatch, rows: list[_Row]) -> None:
        """The group is one from the first micro-batch, so none of its members can have passed."""
        keys = [batch.groups[row] for row in batch.rows if batch.groups[row] is not None]
        if self._group_key is None and keys:
            self._group_key = self._random.choice(keys)
        if self._group_key is not None:
            members = [each for each in rows if batch.groups[each.row] == self._group_key]
            self._group += members[: RESPONSES_PER_STEP - len(self._group)]

    def _finished(self, candidate: Candidate, reasons: list[str]) -> Candidate:
        numbers, key = self._group_numbers, candidate.group
        candidate.response.reasons = tuple(reasons)
        candidate.response.group = None if key is None else numbers.setdefault(key, len(numbers))
        return candidate

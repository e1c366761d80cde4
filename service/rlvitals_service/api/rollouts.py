"""The route that reads rollouts."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from fastapi import APIRouter, Depends, Query, Response
from numpy.typing import NDArray

from rlvitals import wire
from rlvitals.rollouts.response import Reason
from rlvitals_service import json_pieces
from rlvitals_service.api.context import (
    Current,
    Name,
    OptionalName,
    OptionalNatural,
    Steps,
    streams_of,
)
from rlvitals_service.api.priority import turn
from rlvitals_service.api.replies import RequestError, long_reply, returns
from rlvitals_service.intake.uploads import ResponseHeader
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store import streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.attachments.reading import StoredResponse
from rlvitals_service.store.database import Transaction

_PAGE_TOKENS = 250_000
_MAX_LISTED_VALUES = 1000  # Of one label.
_DECIMALS = 6

Order = Literal["step", "k3", "reward_high", "reward_low"]
_SORT_KEYS: dict[Order, Callable[[ResponseHeader], float]] = {
    "step": lambda header: 0,  # They are listed in this order.
    "k3": lambda header: inf if header.k3 is None else -header.k3,
    "reward_high": lambda header: inf if header.reward is None else -header.reward,
    "reward_low": lambda header: inf if header.reward is None else header.reward,
}

router = APIRouter()


class ShownRollout(msgspec.Struct, kw_only=True):
    """One response. Each list has `length` items, and a number that is not finite is null.

    `tokens` counts those in the `mask`. `omitted_tokens` were cut from the end of a very long one.
    """

    step: int
    rank: int
    attempt: int
    index: int
    id: str | None
    group: int | None
    labels: dict[str, str]
    reasons: tuple[str, ...]
    reward: float | None
    rewards: dict[str, float]
    k3: float | None
    loops: bool | None
    tokens: int
    length: int
    omitted_tokens: int
    logp: list[float | None] | None = None
    rollout_logp: list[float | None] | None = None
    entropy: list[float | None] | None = None
    lag: list[float | None] | None = None
    mask: list[bool] | None = None
    kept: list[bool] | None = None
    token_ids: list[int] | None = None
    pieces: list[str] | None = None
    prompt: str | None = None


class RolloutPage(msgspec.Struct):
    """A page of the `total` matching responses. `next` is the `offset` of the page after it.

    `roles` are those with rollouts, and `steps` are all of this role's that have any. `slices` and
    `reasons` are those that occur between `from` and `to`.
    """

    role: str | None
    roles: list[str]
    steps: list[int]
    slices: dict[str, list[str]]
    reasons: list[str]
    total: int
    next: int | None
    rollouts: list[ShownRollout]


@dataclass
class RolloutSelection:
    """Some steps and slices of one role of a run, from the query."""

    run: Name
    steps: Steps
    role: OptionalName = None
    slices: Annotated[list[str] | None, Query(alias="slice", description="LABEL=VALUE")] = None

    def stream(self, tx: Transaction) -> streams.Stream | None:
        """Unless the query names a role, `trainer` is preferred, and `eval` comes last."""
        of_run = streams_of(tx, self.run)
        if self.role is not None:
            return next((each for each in of_run if each.role == self.role), None)
        found = reading.roles(tx, self.run)
        return min(found, key=lambda s: (s.role != "trainer", s.role == EVAL_ROLE), default=None)

    def in_slices(self, found: Iterable[StoredResponse]) -> Iterator[StoredResponse]:
        wanted = set(self.slices or ())
        if faulty := [each for each in wanted if "=" not in each]:
            cure = "Write it as LABEL=VALUE, such as slice=env=math."
            raise RequestError(422, "slice", f"{faulty[0]!r} has no value. {cure}")
        return (
            each
            for each in found
            if not wanted or wanted <= {f"{label}={value}" for label, value in each.slices.items()}
        )


SelectedRollouts = Annotated[RolloutSelection, Depends()]


@router.get("/v1/rollouts", responses=returns(RolloutPage), dependencies=[turn("long")])
def read_rollouts(
    sidecar: Current,
    selected: SelectedRollouts,
    reason: Reason | None = None,
    group: OptionalNatural = None,
    loops: bool | None = None,
    order: Order = "step",
    limit: Annotated[int, Query(ge=0, le=500)] = 32,
    offset: Annotated[int, Query(ge=0, le=wire.MAX_INTEGER)] = 0,
    tokens: bool = True,
) -> Response:
    """The responses that were kept, without those of superseded launches.

    A page also ends once it has 250,000 tokens. `tokens=false` leaves out all that is per token.
    """
    with sidecar.database.read() as tx:
        stream = selected.stream(tx)
        window = selected.steps.of(stream.id if stream else 0)
        survey = _Survey()
        matches = (
            each
            for each in selected.in_slices(map(survey.note, reading.listed(tx, window)))
            if (reason is None or reason in each.header.reasons)
            and group in (None, each.header.group)
            and loops in (None, each.header.loops)
        )
        # One more than is needed, because for none at all it would not read the matches.
        first = heapq.nsmallest(
            offset + limit + 1, map(survey.count, matches), lambda e: _SORT_KEYS[order](e.header)
        )
        page = first[offset : offset + limit]
        if tokens:
            page = reading.first_tokens(page, _PAGE_TOKENS)
        end = offset + len(page)
        outline = RolloutPage(
            role=stream.role if stream else selected.role,
            roles=[each.role for each in reading.roles(tx, selected.run)],
            steps=reading.steps(tx, replace(window, first=0, last=wire.MAX_INTEGER)),
            slices=survey.listed_slices(),
            reasons=sorted(survey.reasons),
            total=survey.matches,
            next=end if page and end < survey.matches else None,
            rollouts=json_pieces.HOLE,
        )
        shown = ([msgspec.json.encode(_shown(tx, each, tokens))] for each in page)
        return long_reply(json_pieces.filled(outline, shown))


class _Survey:
    """What a page says of all responses in range. It is gathered as they pass, to hold none."""

    def __init__(self) -> None:
        self.matches = 0
        self.reasons: set[str] = set()
        self._values: defaultdict[str, set[str]] = defaultdict(set)

    def note(self, response: StoredResponse) -> StoredResponse:
        self.reasons.update(response.header.reasons)
        for label, value in response.slices.items():
            self._values[label].add(value)
        return response

    def count(self, match: StoredResponse) -> StoredResponse:
        self.matches += 1
        return match

    def listed_slices(self) -> dict[str, list[str]]:
        return {
            label: sorted(self._values[label], key=_numbers_in_order)[:_MAX_LISTED_VALUES]
            for label in sorted(self._values)
        }


def _numbers_in_order(value: str) -> tuple[int, str]:
    return len(value) if value.isdecimal() else 0, value


def _shown(tx: Transaction, stored: StoredResponse, with_tokens: bool) -> ShownRollout:
    step, sender = stored.sample.step, stored.sample.sender
    header = msgspec.structs.asdict(stored.header)
    shown = ShownRollout(step=step, rank=sender.rank, attempt=sender.attempt, **header)
    if not with_tokens:
        return shown
    response = reading.load(tx, stored)
    return msgspec.structs.replace(
        shown,
        logp=_as_list(response.logp),
        rollout_logp=_as_list(response.rollout_logp),
        entropy=_as_list(response.entropy),
        lag=_as_list(response.lag),
        mask=_as_list(response.mask),
        kept=_as_list(response.kept),
        token_ids=_as_list(response.tokens),
        pieces=response.pieces,
        prompt=response.prompt,
    )


def _as_list(values: NDArray[Any] | None) -> Any:
    """A float32 would otherwise be written with 17 digits, most of them noise."""
    if values is not None and values.dtype.kind == "f":
        values = values.astype(np.float64).round(_DECIMALS)
    return None if values is None else values.tolist()

"""Describing runs: how far each role has got, and whether it is running, silent or finished."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import msgspec
import sqlalchemy as sa

from rlvitals import catalog
from rlvitals_service.steps import ALL_SENDERS, EVAL_ROLE, Sender, counted_senders
from rlvitals_service.store import schema, streams
from rlvitals_service.store.database import Transaction, matching

Activity = Literal["running", "silent", "finished"]

_steps = schema.steps
_LATEST_STEP = (
    sa.select(_steps.c.step)
    .where(matching(_steps, "stream"), _steps.c.counted)
    .order_by(_steps.c.step.desc())
    .limit(1)
)


class Role(msgspec.Struct):
    """One role of a run.

    Attributes:
        ranks: How many were heard from within the step timeout.
        resumed_at: The steps from which later attempts took over.
        unpooled: The metrics that came as averages without counts.
    """

    role: str
    state: Activity
    step: int | None
    attempt: int
    ranks: int
    world_size: int
    metrics: list[str]
    labels: list[str]
    resumed_at: list[int]
    unpooled: list[str]


class Run(msgspec.Struct):
    """A run. `step` is the trainer's, if it has that role. Times are Unix times."""

    run: str
    state: Activity
    step: int | None
    created_at: float
    heard_at: float
    roles: list[Role]


def current_senders(tx: Transaction, stream: streams.Stream) -> list[Sender]:
    """The latest process of each rank of the latest launch."""
    senders = streams.senders(tx, stream.id, max(stream.contents.resumes))
    return counted_senders(senders, ALL_SENDERS)


def describe(tx: Transaction, found: Sequence[streams.Stream], silent_before: float) -> list[Run]:
    """The runs of these streams, with the latest to be heard first.

    Args:
        found: The streams, ordered by run.
        silent_before: A sender that was last heard before this time is silent.
    """
    runs = []
    for name, group in groupby(found, key=lambda stream: stream.run):
        members = sorted(group, key=lambda stream: stream.role != "trainer")
        roles = [_describe_role(tx, stream, silent_before) for stream in members]
        running = any(role.state == "running" for role in roles)
        runs.append(
            Run(
                name,
                "running" if running else roles[0].state,
                roles[0].step,
                min(stream.created_at for stream in members),
                max(stream.heard_at for stream in members),
                roles,
            )
        )
    return sorted(runs, key=lambda run: -run.heard_at)


def _describe_role(tx: Transaction, stream: streams.Stream, silent_before: float) -> Role:
    senders = current_senders(tx, stream)
    alive = [sender for sender in senders if not sender.closed and sender.heard_at >= silent_before]
    finished = all(sender.closed for sender in senders)
    metrics, resumes = stream.contents.metrics, sorted(stream.contents.resumes.items())
    return Role(
        stream.role,
        "running" if alive else "finished" if finished else "silent",
        tx.value(_LATEST_STEP, stream=stream.id),
        senders[0].attempt,
        len(alive),
        senders[0].world_size,
        sorted(metrics | {each.name for each in catalog.DERIVED if each.source in metrics}),
        sorted(stream.contents.labels),
        [] if stream.role == EVAL_ROLE else [step for _, step in resumes[1:] if step is not None],
        sorted(stream.contents.unpooled),
    )

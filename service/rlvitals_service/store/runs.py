"""Describing runs: how far each role has got, and whether it is running, silent or finished."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import msgspec
import sqlalchemy as sa

from rlvitals_service.steps import EVAL_ROLE, Sender, highest_real_step
from rlvitals_service.store import endings, metric_names, schema, streams
from rlvitals_service.store.database import Transaction, matching
from rlvitals_service.store.endings import Activity, Ending

_steps = schema.steps
_LATEST_STEP = (
    sa.select(_steps.c.step)
    .where(matching(_steps, "stream"), _steps.c.counted, _steps.c.step <= sa.bindparam("bound"))
    .order_by(_steps.c.step.desc())
    .limit(1)
)


class Role(msgspec.Struct):
    """One role of a run.

    Attributes:
        ranks: How many were heard from within the step timeout, and have not ended.
        resumed_at: The steps from which later attempts took over.
        unpooled: The metrics that came as averages without counts.
        error: The type and first line of the first exception that one of its ranks ended on.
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
    error: str | None = None


class Run(msgspec.Struct):
    """A run. Times are Unix times.

    Attributes:
        step: The trainer's, if it has that role.
        error: The type and first line of the first exception that its latest launch raised.
    """

    run: str
    state: Activity
    step: int | None
    created_at: float
    heard_at: float
    roles: list[Role]
    error: str | None = None


def ending(tx: Transaction, run_streams: Sequence[streams.Stream], silent_before: float) -> Ending:
    """The state and error of one run, given all of its streams. It reads only their senders."""
    return endings.of_run(senders_by_role(tx, run_streams, silent_before), silent_before)


def describe(tx: Transaction, found: Sequence[streams.Stream], silent_before: float) -> list[Run]:
    """The runs of these streams, with the latest to be heard first.

    Args:
        found: The streams, ordered by run.
        silent_before: A sender that was last heard before this time is silent.
    """
    runs = []
    for name, group in groupby(found, key=lambda stream: stream.run):
        members = _main_role_first(group)
        senders = senders_by_role(tx, members, silent_before)
        roles = [_describe_role(tx, each, senders[each.role], silent_before) for each in members]
        state, error = endings.of_run(senders, silent_before)
        runs.append(
            Run(
                name,
                state,
                roles[0].step,
                min(stream.created_at for stream in members),
                max(stream.heard_at for stream in members),
                roles,
                error,
            )
        )
    return sorted(runs, key=lambda run: -run.heard_at)


def _main_role_first(run_streams: Iterable[streams.Stream]) -> list[streams.Stream]:
    return sorted(run_streams, key=lambda each: (each.role != "trainer", each.role == EVAL_ROLE))


def senders_by_role(
    tx: Transaction, run_streams: Iterable[streams.Stream], silent_before: float
) -> dict[str, list[Sender]]:
    return {
        each.role: streams.current_senders(tx, each, silent_before)
        for each in _main_role_first(run_streams)
    }


def _describe_role(
    tx: Transaction, stream: streams.Stream, senders: Sequence[Sender], silent_before: float
) -> Role:
    state, error = endings.of_role(senders, silent_before)
    resumes = sorted(stream.contents.resumes.items())
    return Role(
        stream.role,
        state,
        tx.value(_LATEST_STEP, stream=stream.id, bound=highest_real_step(senders)),
        senders[0].attempt,
        len(endings.alive(senders, silent_before)),
        senders[0].world_size,
        sorted(metric_names.readable(stream)),
        sorted(stream.contents.labels),
        [] if stream.role == EVAL_ROLE else [step for _, step in resumes[1:] if step is not None],
        sorted(metric_names.unpooled(stream)),
        error,
    )

"""Reading where a run's time goes, from its `seconds/` metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import msgspec
import numpy as np

from rlvitals.catalog import EVAL_ROLE, TRAINER_ROLE
from rlvitals.phases import STEP_SECONDS, is_occasional
from rlvitals.summary import UNLABELLED
from rlvitals_service import timing
from rlvitals_service.intake import codec
from rlvitals_service.steps import State
from rlvitals_service.store import metric_names, series, spacing
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.streams import Stream

_RANK_STEPS = 16
_OVERLAP, _UNEVEN = 1.02, 1.1
_RESPONSE_LENGTH, _VERL_TOKENS = "response_length", "verl/perf/total_num_tokens"


class SlowestRank(msgspec.Struct):
    """A rank's mean seconds for a step, beside the median of the other ranks' means."""

    rank: int
    seconds: float
    others_seconds: float
    stands_out: bool


class PhaseTime(msgspec.Struct):
    """`seconds` is the mean for a step. `name` is null for the time that is in no phase."""

    name: str | None
    seconds: float
    share: float | None
    slowest: SlowestRank | None


class TimePoint(msgspec.Struct):
    """The mean of the steps from `first_step` to `step`. `phases` is in the reply's order."""

    first_step: int
    step: int
    seconds: float
    phases: list[float]
    tokens_per_second: float | None


class TimeSpent(msgspec.Struct):
    """Closed steps only. A phase's time at a step is the mean over the ranks that timed it.

    Attributes:
        role: Null if no role has timings.
        seconds: The mean length of a step.
        tokens: What `tokens_per_second` counts: "response" or "prompt and response".
        rank_steps: The first and last of the latest steps, over which ranks are compared.
        overlapping: Phases ran side by side, so they add up to more than the step.
    """

    role: str | None
    steps: int = 0
    seconds: float | None = None
    tokens: str | None = None
    tokens_per_second: float | None = None
    rank_steps: tuple[int, int] | None = None
    overlapping: bool = False
    phases: list[PhaseTime] = []
    points: list[TimePoint] = []


@np.errstate(all="ignore")
def read(
    tx: Transaction, streams: Sequence[Stream], role: str | None, steps: series.Window, limit: int
) -> TimeSpent:
    """`steps` says which to read, of whichever stream has the timings."""
    streams = sorted(streams, key=lambda each: (each.role == EVAL_ROLE, each.role != TRAINER_ROLE))
    timed = (each for each in streams if timing.timed_metrics(each.contents.metrics))
    stream = next((each for each in timed if role in (None, each.role)), None)
    if stream is None:
        return TimeSpent(None)
    window = replace(steps, stream=stream.id)
    timings = {
        metric: (table[:, Column.STEP].copy(), table[:, Column.SUM] / table[:, Column.COUNT])
        for metric in timing.timed_metrics(stream.contents.metrics)
        if len(table := _closed(tx, window, metric))
    }
    if not timings:
        return TimeSpent(stream.role)
    numbers = spacing.all_steps(at for at, _ in timings.values())
    means = {metric: _at(numbers, *each) for metric, each in timings.items()}
    whole = means.pop(STEP_SECONDS, np.full(len(numbers), np.nan))
    phases: dict[str | None, Table] = {name: np.nan_to_num(each) for name, each in means.items()}
    zeros = np.zeros(len(numbers))
    in_phases = sum(phases.values(), zeros)
    occasional = sum((each for name, each in phases.items() if is_occasional(name or "")), zeros)
    seconds = timing.step_time_of(
        np.where(np.isnan(whole), in_phases, whole), in_phases, occasional
    )
    if STEP_SECONDS in timings:
        phases[None] = np.maximum(0.0, seconds - in_phases)

    counted_roles = [stream] if stream.role == EVAL_ROLE else streams
    kind, tokens = _tokens(tx, counted_roles, stream, window, numbers)
    tokens = _spread_over_batches(tokens, seconds)
    recent = int(numbers[-_RANK_STEPS:][0]), int(numbers[-1])
    slowest = _slowest_ranks(tx, replace(window, first=recent[0], last=recent[1]), list(timings))
    edges = np.linspace(0, len(numbers), min(limit, len(numbers)) + 1).round().astype(int)
    return TimeSpent(
        stream.role,
        len(numbers),
        float(seconds.mean()),
        kind,
        _rate(tokens, seconds),
        recent if slowest else None,
        bool(in_phases.sum() > _OVERLAP * seconds.sum()),
        [
            PhaseTime(
                name and timing.phase_name(name),
                float(each.mean()),
                _rate(each, seconds),
                slowest.get(name or ""),
            )
            for name, each in phases.items()
        ],
        [
            TimePoint(
                int(numbers[part][0]),
                int(numbers[part][-1]),
                float(seconds[part].mean()),
                [float(each[part].mean()) for each in phases.values()],
                _rate(tokens[part], seconds[part]),
            )
            for part in map(slice, edges[:-1], edges[1:])
        ],
    )


def _closed(tx: Transaction, window: series.Window, metric: str) -> Table:
    table = series.read(tx, window, metric).get(UNLABELLED, np.empty((0, len(Column))))
    kept: Table = table[(table[:, Column.STATE] != State.OPEN) & (table[:, Column.COUNT] > 0)]
    return kept


def _at(numbers: Table, steps: Table, values: Table) -> Table:
    """The `values` of some `steps` at the steps in `numbers`, with NaN where there is none."""
    found = np.full(len(numbers), np.nan)
    _, places, rows = np.intersect1d(numbers, steps, return_indices=True)
    found[places] = values[rows]
    return found


def _rate(amounts: Table, seconds: Table) -> float | None:
    """Over the steps at which the amount is known."""
    known = ~np.isnan(amounts)
    total = seconds[known].sum()
    return float(amounts[known].sum() / total) if total > 0 else None


def _spread_over_batches(tokens: Table, seconds: Table) -> Table:
    """Steps that reuse a batch share its tokens, by their time, so they all have one rate."""
    batches = np.cumsum(tokens != 0)
    shares = seconds / np.bincount(batches, seconds)[batches]
    spread: Table = np.bincount(batches, tokens)[batches] * shares
    spread[batches == 0] = np.nan  # Their batch was sampled before the first step that is read.
    return spread


def _tokens(
    tx: Transaction, streams: Sequence[Stream], timed: Stream, window: series.Window, numbers: Table
) -> tuple[str | None, Table]:
    """What is counted, and the count at each step. A mean length without its count gives none."""
    for stream in streams:
        is_other_evaluation = stream.role == EVAL_ROLE and stream is not timed
        if is_other_evaluation or _RESPONSE_LENGTH in metric_names.unpooled(stream):
            continue
        table = _closed(tx, replace(window, stream=stream.id), _RESPONSE_LENGTH)
        if (table[:, Column.COUNT] > table[:, Column.BATCHES]).any():
            # A step without lengths trained on earlier rollouts. A partial one lacks some ranks'.
            is_complete = table[:, Column.STATE] == State.COMPLETE
            steps = table[:, Column.STEP]
            tokens = _at(numbers, steps, np.where(is_complete, table[:, Column.SUM], np.nan))
            tokens[~np.isin(numbers, steps)] = 0.0
            return "response", tokens
    table = _closed(tx, window, _VERL_TOKENS)
    tokens = _at(numbers, table[:, Column.STEP], table[:, Column.SUM])
    return "prompt and response" if len(table) else None, tokens


def _slowest_ranks(
    tx: Transaction, window: series.Window, metrics: Sequence[str]
) -> dict[str, SlowestRank]:
    """For each phase that several ranks timed. Ranks wait for each other, so their sums agree."""
    seen: defaultdict[tuple[str, int], list[float]] = defaultdict(list)

    def means(data: bytes) -> dict[str, float | None]:
        stats = codec.decode_unsliced(data)
        return {metric: stats[metric].mean for metric in metrics if metric in stats}

    for step, parts in series.scan(tx, window, means, by_rank=True):
        for rank, of_record in parts:
            if rank is None or step.state == State.OPEN:
                continue
            for metric, mean in of_record.items():
                if mean is not None:
                    seen[metric, rank].append(mean)
    by_metric: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for (metric, rank), values in seen.items():
        by_metric[metric][rank] = sum(values) / len(values)
    found = {}
    for metric, ranks in by_metric.items():
        rank = max(ranks, key=ranks.__getitem__)
        if others := [seconds for each, seconds in ranks.items() if each != rank]:
            usual = median(others)
            found[metric] = SlowestRank(rank, ranks[rank], usual, ranks[rank] > _UNEVEN * usual)
    return found

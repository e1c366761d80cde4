"""Which of several runs is best so far: by an evaluation's score, or else by reward."""

import math
from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.rules.evaluation import EVALUATION, is_lower_better
from rlvitals_service.overview.curves import Curves, MetricName, means
from rlvitals_service.store.columns import Column, Table

_REWARD = MetricName(None, "reward")
_REWARD_STEPS = 10
_MIN_STEPS_FOR_NOISE = 3
_CLEAR_LEAD = 3.0  # In standard errors of the difference.


class RecentMean(msgspec.Struct):
    """A metric pooled over some steps. Its standard `error` is null if it is not known."""

    first_step: int
    step: int
    mean: float
    error: float | None


class Scoreboard(msgspec.Struct):
    """Each run's latest evaluation, or its reward over its last ten steps. Null if it has none."""

    role: str | None
    metric: str
    title: str
    values: list[RecentMean | None]


class BestRun(msgspec.Struct):
    """`clear` says whether it leads by more than the noise, and is null if that is not known."""

    run: str
    role: str | None
    metric: str
    clear: bool | None
    message: str


def scoreboards(runs: Sequence[Curves]) -> list[Scoreboard]:
    """The evaluation score that most of the runs have, and then reward."""
    counts = Counter(
        name
        for run in runs
        for name, stream in run.streams.items()
        if EVALUATION.watches(stream.role, name.metric)
    )
    scores = sorted(counts, key=lambda name: (-counts[name], len(name.metric), name.metric))
    boards = [
        Scoreboard(
            name.role,
            name.metric,
            f"{name.role} {name.metric}" if name.role else name.metric,
            [_recent(run.table(name), steps) for run in runs],
        )
        for name, steps in [*((score, 1) for score in scores[:1]), (_REWARD, _REWARD_STEPS)]
    ]
    return [board for board in boards if any(board.values)]


@np.errstate(all="ignore")
def _recent(table: Table, steps: int) -> RecentMean | None:
    if not len(rows := table[-steps:]):
        return None
    count = rows[:, Column.COUNT].sum()
    error = math.nan
    if len(rows) >= _MIN_STEPS_FOR_NOISE:
        error = float(np.std(means(rows), ddof=1) / math.sqrt(len(rows)))
    elif len(rows) == 1 and count > 1:
        error = float(np.sqrt(rows[0, Column.M2] / (count - 1) / count))
    first, last = int(rows[0, Column.STEP]), int(rows[-1, Column.STEP])
    mean = float(rows[:, Column.SUM].sum() / count)
    return RecentMean(first, last, mean, error if math.isfinite(error) else None)


def best(names: Sequence[str], boards: Sequence[Scoreboard]) -> BestRun | None:
    """By the board that has the most runs. None if fewer than two can be ranked."""
    board = max(boards, key=lambda each: sum(map(bool, each.values)), default=None)
    if board is None or sum(map(bool, board.values)) < 2:
        return None
    sign = 1 if is_lower_better(board.metric) else -1
    ranked = [(name, value) for name, value in zip(names, board.values, strict=True) if value]
    (leader, top), (second, other), *_ = sorted(ranked, key=lambda pair: sign * pair[1].mean)
    lead, clear = abs(top.mean - other.mean), None
    if not lead:
        clear = False
    elif top.error is not None and other.error is not None:
        clear = lead > _CLEAR_LEAD * math.hypot(top.error, other.error)

    ours, theirs = (phrases.value(board.metric, each.mean) for each in (top, other))
    message = f"{leader} is best so far by {board.title}: {ours}, against {theirs} for {second}."
    if not lead:
        message = f"{leader} and {second} are level by {board.title}, at {ours}."
    elif clear is False:
        message += " That lead is within the noise."
    elif clear is None:
        message += " There are too few values to say whether that is noise."
    if abs(top.step - other.step) > max(_REWARD_STEPS, 0.1 * max(top.step, other.step)):
        message += f" They are at steps {top.step:,} and {other.step:,}."
    return BestRun(leader, board.role, board.metric, clear, message)

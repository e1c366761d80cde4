"""What `/v1/compare` says of several runs: the best, where they part, and what differs."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from rlvitals import catalog
from rlvitals_service.alerts import phrases
from rlvitals_service.overview import differences, parting, ranking
from rlvitals_service.overview.curves import Curves, MetricName, means
from rlvitals_service.overview.parting import LeastGap
from rlvitals_service.store import configs, streams
from rlvitals_service.store.columns import Column
from rlvitals_service.store.database import Transaction

_LEVEL, _SHARE, _FACTOR = LeastGap(0.3), LeastGap(0.5, 0.03), LeastGap(0.6)
# What a run did, and not what it was told to do: a different `lr` is no parting.
WATCHED = {
    "reward": LeastGap(0.2, 0.02),
    "entropy": _LEVEL,
    "response_length": _LEVEL,
    "truncated_fraction": _SHARE,
    "repetition_fraction": _SHARE,
    "rejection_fraction": _SHARE,
    "clipfrac": _SHARE,
    "k3": LeastGap(0.6, 1e-5),
    "approxkl": LeastGap(0.6, 1e-5),
    "ref_k3": LeastGap(0.6, 1e-4),
    "grad_norm": _FACTOR,
    "value_loss": _FACTOR,
}
_MAX_OTHER_METRICS = 12
_MAX_NAMED = 3
_REPLICATES_SHARE = 0.5  # Seeds of one config must differ by a factor of two at least.


class Parting(msgspec.Struct):
    """Where a run parts from the first run. `step` is an estimate, and null if it does not.

    Attributes:
        metric: The one that parts first.
        followed_by: The others that part, in order.
        shared_steps: The most steps that both runs have of any metric that was compared.
    """

    run: str
    message: str
    shared_steps: int
    step: int | None = None
    metric: str | None = None
    followed_by: list[str] = []


class RunComparison(msgspec.Struct):
    """Several runs, side by side.

    Attributes:
        runs: Those that exist, in the order of each scoreboard's values.
        missing: Those that don't.
        partings: One for each run after the first, with the earliest first.
        configured: The runs that have a config, in the order of each difference's values.
        reconfigured: Those whose earlier launches had other settings than the ones compared.
    """

    runs: list[str]
    missing: list[str]
    best: ranking.BestRun | None
    scores: list[ranking.Scoreboard]
    partings: list[Parting]
    configured: list[str]
    reconfigured: list[str]
    differences: list[differences.Difference]


class _MetricParting(msgspec.Struct):
    step: int
    metric: str
    evidence: str
    is_from_start: bool


def compare(tx: Transaction, names: Sequence[str]) -> RunComparison:
    found = {name: streams.of_run(tx, name) for name in names}
    runs = [Curves(tx, each) for each in found.values() if each]
    present = [each.run for each in runs]
    recorded = {name: configs.latest(tx, name) for name in present}
    config = {name: each.config if each else {} for name, each in recorded.items()}
    configured = [name for name in present if config[name]]
    reconfigured = [n for n in configured if differences.was_reconfigured(configs.history(tx, n))]
    throughout = {name: {} if name in reconfigured else config[name] for name in present}
    partings = [
        _parting(run, first, differences.are_replicates(throughout[run.run], throughout[first.run]))
        for first in runs[:1]
        for run in runs[1:]
    ]
    scores = ranking.scoreboards(runs)
    return RunComparison(
        present,
        [name for name, each in found.items() if not each],
        ranking.best(present, scores),
        scores,
        sorted(partings, key=lambda each: (each.step is None, each.step)),
        configured,
        reconfigured,
        differences.between([config[name] for name in configured]),
    )


def _parting(run: Curves, first: Curves, are_replicates: bool) -> Parting:
    found, most_shared = [], 0
    for metric, least in _compared_metrics(run, first):
        if are_replicates:
            least = least._replace(share=max(least.share, _REPLICATES_SHARE))
        shared, parted = _compare_metric(run, first, metric, least)
        most_shared = max(most_shared, shared)
        found += [parted] if parted else []
    if most_shared < parting.MIN_STEPS:
        message = f"{run.run} and {first.run} share too few steps to tell whether they part."
        return Parting(run.run, message, most_shared)
    if not found:
        message = (
            f"{run.run} does not clearly part from {first.run} in {most_shared:,} shared steps."
        )
        return Parting(run.run, message, most_shared)

    lead, *rest = sorted(found, key=lambda each: each.step)
    followers = [each.metric for each in rest]
    when = "at once" if lead.is_from_start else f"near step {lead.step:,}"
    message = f"{run.run} parts from {first.run} {when}, in {lead.metric}: {lead.evidence}."
    if later := [f"{each.metric} near step {each.step:,}" for each in rest[:_MAX_NAMED]]:
        message += f" It also parts in {phrases.joined(later)}."
    if are_replicates:
        message += " No setting differs, seeds aside."
    return Parting(run.run, message, most_shared, lead.step, lead.metric, followers)


def _compared_metrics(run: Curves, first: Curves) -> Iterator[tuple[str, LeastGap]]:
    """The watched metrics that both have. If there are none, some of the user's own."""
    shared = {name.metric for name in run.streams.keys() & first.streams.keys() if not name.role}
    if shared & WATCHED.keys():
        return ((metric, least) for metric, least in WATCHED.items() if metric in shared)
    own = sorted(name for name in shared if "/" not in name and not catalog.describe(name))
    return ((metric, _LEVEL) for metric in own[:_MAX_OTHER_METRICS])


def _compare_metric(
    run: Curves, first: Curves, metric: str, least: LeastGap
) -> tuple[int, _MetricParting | None]:
    """How many steps of the metric both have, and where it parts."""
    ours, theirs = (each.table(MetricName(None, metric)) for each in (run, first))
    steps, in_ours, in_theirs = np.intersect1d(
        ours[:, Column.STEP], theirs[:, Column.STEP], assume_unique=True, return_indices=True
    )
    a, b = means(ours)[in_ours], means(theirs)[in_theirs]
    if (split := parting.find(a, b, least)) is None:
        return len(steps), None
    level, other = (phrases.value(metric, float(each[split.clear].mean())) for each in (a, b))
    start, end = steps[split.clear][[0, -1]]
    evidence = f"{level} against {other}, on average over steps {start:,.0f} to {end:,.0f}"
    return len(steps), _MetricParting(int(steps[split.onset]), metric, evidence, split.onset == 0)

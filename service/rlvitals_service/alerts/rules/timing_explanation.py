"""Which phase made the steps slow, on which rank, and whether longer responses account for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from statistics import fmean, median
from typing import NamedTuple

from rlvitals.catalog import EVAL_ROLE
from rlvitals.phases import STEP_SECONDS, is_occasional
from rlvitals.summary import UNLABELLED
from rlvitals_service import timing
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.slowdown import typical
from rlvitals_service.alerts.evidence import RANK_LABEL, ByStep, Evidence
from rlvitals_service.alerts.rules.base import Explanation
from rlvitals_service.alerts.rules.policy import RESPONSE_LENGTH

_LENGTH = "response_length"
_LONGER = 1.1
_LENGTH_EXPONENT = 1.5  # Attention makes time grow faster than length.
_SAME_FOR_ANY_LENGTH = ("seconds/sync_weights",)
_NOTABLE_SHARE = 0.25
_COMPARED_BLOCKS = 12

_ADVICE = {
    "generate": "Check the samplers for a lost replica or a full KV cache, and any tool calls.",
    "wait": "The trainer is waiting: check the samplers, the rewards and the weight sync.",
    "reward": "Check the reward functions, and any judge or sandbox that they call.",
    "sync_weights": "Check the network or the file system between the trainer and the samplers.",
}
_USUAL_ADVICE = "Check for throttling, memory pressure and other jobs on the same machines."

SecondsByStep = Mapping[int, Mapping[str, float]]


class SlowSteps(NamedTuple):
    """The steps that were slow and the usual ones before, to be compared in blocks."""

    before: list[int]
    slow: list[int]
    block_size: int
    onset: int


class _Growth(NamedTuple):
    before: float
    now: float

    @property
    def gain(self) -> float:
        return self.now - self.before

    def __str__(self) -> str:
        return f"from {_seconds(self.before)} to {_seconds(self.now)}"


_GrowthByRank = dict[str, _Growth]


def explain_slow_steps(breach: SlowSteps, evidence: Evidence) -> Explanation:
    breach = breach._replace(before=breach.before[-_COMPARED_BLOCKS * breach.block_size :])
    metrics = timing.timed_metrics(evidence.reader.metrics())
    ranks = _read_ranks(evidence, metrics, breach)

    def by_rank(value: Callable[[Mapping[str, float]], float]) -> _GrowthByRank:
        found = {
            rank: _growth({step: value(seconds) for step, seconds in steps.items()}, breach)
            for rank, steps in ranks.items()
        }
        return {rank: growth for rank, growth in found.items() if growth}

    wholes = by_rank(timing.working_time).values()
    whole = _Growth(max(each.before for each in wholes), max(each.now for each in wholes))
    phases = {
        metric: by_rank(methodcaller("get", metric, 0.0))
        for metric in metrics
        if metric != STEP_SECONDS and not is_occasional(metric)
    }
    phases[STEP_SECONDS] = by_rank(timing.untimed)

    summary = f"Steps take {_seconds(whole.now)} since step {breach.onset}, "
    summary += f"from {_seconds(whole.before)}."
    stragglers = _stragglers(phases, whole.gain)
    if stragglers:
        metric, slow_ranks = stragglers[0]
        summary += _of_stragglers(stragglers, phases)
        advice = "Check that rank's machine, and whether it is given more work than the others."
        is_expected = False
    else:
        pooled = {name: _pooled(each) for name, each in phases.items()}
        metric, *others = sorted(pooled, key=lambda name: -pooled[name].gain)
        if len(phases) > 1:
            grown = [name for name in others if pooled[name].gain > _NOTABLE_SHARE * whole.gain]
            for name in metric, *grown:
                summary += f" {_subject(name)} grew {pooled[name]}."
        on_lengths, is_expected = _of_lengths(evidence, breach, metric, pooled[metric])
        summary += on_lengths
        slow_ranks, advice = [], _ADVICE.get(timing.phase_name(metric), _USUAL_ADVICE)
        if is_expected:
            advice = "If that is not wanted, check the length limit and any length penalty."
    is_whole = metric == STEP_SECONDS
    level = whole if is_whole else _pooled(phases[metric])
    return Explanation(
        metric=metric,
        value=level.now,
        baseline=level.before,
        first_step=breach.onset,
        summary=summary,
        advice=advice,
        suspects=[{RANK_LABEL: rank} for rank in slow_ranks] if len(stragglers) == 1 else [],
        is_expected=is_expected,
    )


def _read(evidence: Evidence, metric: str, by: str | None, breach: SlowSteps) -> dict[str, ByStep]:
    """After a resume, the first of the steps may be an earlier attempt's."""
    reader = evidence.reader
    read = reader.read(metric, by, breach.before[0], breach.slow[-1])
    found = {value: dict(steps) for value, steps in read.items()}
    first = min((min(steps) for steps in found.values()), default=breach.slow[-1])
    for step in (each for each in breach.before + breach.slow if each < first):
        for value, steps in reader.read_earlier(metric, by, step).items():
            found.setdefault(value, {}).update(steps)
    return found


def _read_ranks(
    evidence: Evidence, metrics: Sequence[str], breach: SlowSteps
) -> Mapping[str, SecondsByStep]:
    """Each rank's times. If some steps are no longer kept by rank, their means, as one rank."""
    for by in RANK_LABEL, None:
        ranks: defaultdict[str, dict[int, dict[str, float]]] = defaultdict(dict)
        for metric in metrics:
            for rank, steps in _read(evidence, metric, by, breach).items():
                for step, moments in steps.items():
                    if moments.observations:
                        ranks[rank].setdefault(step, {})[metric] = moments.mean
        if UNLABELLED not in ranks:
            break
    return ranks


def _growth(values: Mapping[int, float], breach: SlowSteps) -> _Growth | None:
    before = [values[step] for step in breach.before if step in values]
    now = [values[step] for step in breach.slow if step in values]
    if not (before and now):
        return None
    return _Growth(typical(before, breach.block_size), typical(now, breach.block_size))


def _pooled(ranks: _GrowthByRank) -> _Growth:
    return _Growth(*(fmean(levels) for levels in zip(*ranks.values(), strict=True)))


def _stragglers(phases: Mapping[str, _GrowthByRank], gain: float) -> list[tuple[str, list[str]]]:
    """The phase in which some ranks alone lost the time, and those ranks.

    The others then lose as much by waiting for them, in a later phase. So it is that of the fewest
    ranks and, if the order is known, the earliest. If that leaves a doubt, it gives more than one.
    """
    found = []
    for metric, ranks in phases.items():
        gains = {rank: each.gain for rank, each in ranks.items()}
        least, most = min(gains.values()), max(gains.values())
        if most - least > gain / 2 > least:
            slow = [rank for rank in gains if gains[rank] > (least + most) / 2]
            found.append((metric, sorted(slow, key=lambda rank: (len(rank), rank))))
    if len(found) < 2:
        return found
    least_ranks = min(len(slow) for _, slow in found)
    fewest = [each for each in found if len(each[1]) == least_ranks]
    if any(timing.usual_place(metric) is None for metric, _ in found):
        return fewest
    earliest = found[0]  # `phases` is in the usual order.
    return [earliest] if earliest in fewest else [earliest, *fewest]


def _of_stragglers(
    stragglers: list[tuple[str, list[str]]], phases: Mapping[str, _GrowthByRank]
) -> str:
    text = ""
    for metric, slow in stragglers:
        ranks = phases[metric]
        rest = median(each.now for rank, each in ranks.items() if rank not in slow)
        growth = _pooled({rank: ranks[rank] for rank in slow})
        text += f" {_subject(metric)} grew {growth} on {phrases.listing('rank', slow)}, "
        text += f"and takes {_seconds(rest)} elsewhere."
    return text + (" One of these may be waiting for another." if len(stragglers) > 1 else "")


def _of_lengths(
    evidence: Evidence, breach: SlowSteps, metric: str, phase: _Growth
) -> tuple[str, bool]:
    """A sentence on the responses' length, and whether that accounts for the phase's growth."""
    own = _read(evidence, _LENGTH, None, breach).get(UNLABELLED, {})
    by_step = {step: each.mean for step, each in own.items() if each.observations}
    for role, state in evidence.roles.items():  # In AReaL, the role with the times has no lengths.
        track = state.tracks.get(next(iter(RESPONSE_LENGTH.signals_by_key)))
        if track and not by_step and role != EVAL_ROLE:
            by_step = {each.step: each.value for each in track.baseline + track.while_firing}
    lengths = _growth(by_step, breach._replace(block_size=1))
    if lengths is None or lengths.before <= 0:
        return "", False
    ratio = lengths.now / lengths.before
    if ratio < _LONGER:
        return " Responses are no longer than before." if ratio < 1.03 else "", False
    change = f"from {lengths.before:,.0f} to {lengths.now:,.0f} tokens"
    if metric not in _SAME_FOR_ANY_LENGTH and phase.now <= phase.before * ratio**_LENGTH_EXPONENT:
        return f" Longer responses explain it: they went {change}.", True
    return f" Responses went {change}, which is too little to explain it.", False


def _subject(metric: str) -> str:
    if metric == STEP_SECONDS:
        return "The time outside the timed phases"
    return f"The phase {timing.phase_name(metric)}"


def _seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 99.95 else f"{value:.3g} s"

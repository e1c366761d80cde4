"""Comparing the parts of a batch during a change, to see which stand out from the noise. No I/O."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from rlvitals.catalog import LENGTH_LABEL
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import noise_floor
from rlvitals_service.alerts.evidence import ByStep, Moments, add_up
from rlvitals_service.alerts.location import Suspects

_LEAST_SHARE = 0.5  # Of the change, that the suspects must hold.
_TIMES_THE_REST = 2.5  # How much further than the other parts each must have moved.
_LOG_NOISE = 0.15  # A part of a batch is noisier than the whole that `noise_floor` is for.
_MOVED_SIGMAS = 3.0
_CONFIRMING_STEPS = 3
_HEAVY = 2.0  # From this multiple of its usual dispersion, a part's sum rests on a few values.
_MOST_PASSES = 10


class PartStats(NamedTuple):
    """One rank, or one value of a label, during a change.

    Attributes:
        before: Its means at some steps before the change.
        independent_samples: The number behind all of `steps`: for a mean of tokens, its sequences.
    """

    steps: ByStep
    before: Sequence[float]
    independent_samples: float


class _Pool(NamedTuple):
    """Sums over some parts. `expected` is what `total` would be at their baselines."""

    parts: float = 0.0
    weight: float = 0.0
    total: float = 0.0
    expected: float = 0.0
    m2: float = 0.0
    samples: float = 0.0

    def plus(self, other: "_Pool") -> "_Pool":
        return _Pool._make(map(operator.add, self, other))

    def minus(self, other: "_Pool") -> "_Pool":
        return _Pool._make(map(operator.sub, self, other))

    @property
    def mean(self) -> float:
        return self.total / self.weight

    @property
    def baseline(self) -> float:
        return self.expected / self.weight


def _mean(values: Sequence[float]) -> float:
    """Unlike `statistics.fmean`, this does not raise on an overflow."""
    return sum(values) / len(values)


class Comparison:
    """Two or more parts, each measured from its own baseline, so one that is always high is clear.

    Args:
        baseline: The whole batch's, for parts with no history.
        usual_dispersion: The `Moments.dispersion` of a healthy step, if there is one.
        healthy_up_to: Parts whose mean is no higher have not moved, whatever their baseline.
    """

    def __init__(
        self,
        detector: Detector,
        parts: Mapping[str, PartStats],
        baseline: float,
        usual_dispersion: float | None,
        healthy_up_to: float = -math.inf,
    ) -> None:
        self._healthy_up_to = healthy_up_to
        self._detector, self._parts, self._usual_dispersion = detector, parts, usual_dispersion
        self._moments = {name: add_up(part.steps.values()) for name, part in parts.items()}
        history = max(len(part.before) for part in parts.values())
        own = {name: _mean(part.before) for name, part in parts.items() if part.before}
        self._pools = {name: self._measure(name, own.get(name, baseline)) for name in parts}
        # If the parts' own changes don't explain the whole's, a high part has grown in size.
        whole = self._pool(parts)
        if self._change(whole) < _LEAST_SHARE * detector.sign * (whole.mean - baseline):
            self._pools = {name: self._measure(name, baseline) for name in parts}
        steps = max(len(part.steps) for part in parts.values())
        self._baseline_noise = math.sqrt(1 + steps / history) if history else 1.0
        self._wander = self._step_to_step_noise()
        self._worst_first = sorted(parts, key=lambda name: -self._shift(self._pools[name]))
        # Among many parts the highest is high by chance, so the threshold rises with their number.
        self._threshold = math.sqrt(2 * math.log(len(parts))) + 1.75

    def suspects(self, label: str) -> Suspects | None:
        """Every part that stands out from the rest, even if they are the majority."""
        # Where a fault begins at some position, that length's bucket has a tail of bad tokens.
        # So one bucket that is clear of the cap on tails vouches for the others.
        is_length = label == LENGTH_LABEL
        if not (z_scores := self._settle(caps_tails=not is_length)):
            return None
        others = [name for name in self._parts if name not in z_scores]
        inside, rest = self._pool(z_scores), self._pool(others)
        if all(self._tail_z_score(name, rest) <= self._threshold for name in z_scores):
            return None
        excess = self._change(inside) * inside.weight
        share = excess / (excess + max(0.0, self._change(rest) * rest.weight))
        leads = self._leads(z_scores, others)
        # When the whole batch has moved, heavy tails put some part far ahead at any one step.
        if self._has_moved(rest):
            is_confirmed = not is_length and all(leads) and len(leads) >= _CONFIRMING_STEPS
        else:
            is_confirmed = sum(leads) > len(leads) / 2
        if not (is_confirmed and share >= _LEAST_SHARE):
            return None
        chosen = sorted(z_scores, key=lambda name: -z_scores[name])
        return Suspects(label, chosen, share, z_scores[chosen[0]])

    def is_spread(self) -> bool:
        """Whether the change shows even in the half of the parts that moved least."""
        calmer = self._pool(self._worst_first[len(self._parts) // 2 :])
        whole = self._change(self._pool(self._parts))
        return self._has_moved(calmer) or self._change(calmer) > whole / _TIMES_THE_REST > 0

    def _best_cut(self) -> int:
        """How many of the worst parts to try first: the split in two that explains most (Otsu)."""
        pools = [self._pools[name] for name in self._worst_first]
        precisions = [self._noise(pool) ** -2 for pool in pools]
        weights = list(accumulate(precisions))
        sums = list(accumulate(p * self._shift(q) for p, q in zip(precisions, pools, strict=True)))

        def explained(cut: int) -> float:
            above, below = weights[cut - 1], weights[-1] - weights[cut - 1]
            if not above * below > 0:
                return 0.0
            gap = sums[cut - 1] - above * sums[-1] / weights[-1]
            return gap * gap / (above * below)

        return max(range(1, len(pools)), key=explained)

    def _settle(self, *, caps_tails: bool) -> dict[str, float]:
        """Test each part against the unchosen, until the choice holds. Gives its z-scores."""
        chosen = set(self._worst_first[: self._best_cut()])
        for _ in range(_MOST_PASSES):
            rest = self._pool(name for name in self._parts if name not in chosen)
            z_scores = {}
            for name, pool in self._pools.items():
                others = rest if name in chosen else rest.minus(pool)
                z_score = self._z_score(name, others) if others.weight > 0 else 0.0
                if caps_tails and z_score > self._threshold:
                    z_score = min(z_score, self._tail_z_score(name, others))
                if z_score > self._threshold:
                    z_scores[name] = z_score
            if z_scores.keys() == chosen:
                return z_scores
            chosen = set(z_scores)
        return {}

    def _z_score(self, name: str, rest: _Pool) -> float:
        """How much further than the rest a part moved, in units of their noise."""
        pool = self._pools[name]
        if self._change(pool) <= _TIMES_THE_REST * max(0.0, self._change(rest)):
            return 0.0
        # A part that only moved less the other way is not at fault.
        gap = self._shift(pool) - max(0.0, self._shift(rest))
        return gap / math.hypot(self._noise(pool), self._noise(rest))

    def _tail_z_score(self, name: str, rest: _Pool) -> float:
        """A cap for a sum that rests on a few tokens or sequences, which must land in some part.

        It is the binomial likelihood ratio of that many falling in this part and not in the rest.
        """
        pool, dispersion = self._pools[name], self._moments[name].dispersion
        has_tails = self._detector.scale == "log" and not self._detector.falling
        if not has_tails or dispersion < _HEAVY or pool.mean <= 0 or rest.mean <= 0:
            return math.inf
        usual = self._usual_dispersion or Moments(rest.weight, rest.total, rest.m2).dispersion
        carriers = pool.weight / dispersion
        if dispersion > _HEAVY * usual:
            carriers = min(carriers, pool.samples * usual / dispersion)
        pooled = math.log(max(pool.plus(rest).mean, rest.mean))
        deviance = sum(each.total * (math.log(each.mean) - pooled) for each in (pool, rest))
        return math.sqrt(2 * max(1.0, carriers) * max(0.0, deviance) / pool.total)

    def _leads(self, chosen: Iterable[str], others: Iterable[str]) -> list[bool]:
        """At each step that has both, whether the chosen parts are well ahead of the others."""
        inside, rest = self._change_by_step(chosen), self._change_by_step(others)
        return [inside[step] > 2 * max(0.0, rest[step]) for step in inside.keys() & rest.keys()]

    def _change_by_step(self, names: Iterable[str]) -> dict[int, float]:
        pools: dict[int, _Pool] = {}
        for name in names:
            baseline = self._pools[name].baseline
            for step, each in self._parts[name].steps.items():
                pool = _Pool(1, each.observations, each.total, baseline * each.observations)
                pools[step] = pools.get(step, _Pool()).plus(pool)
        return {step: self._change(pool) for step, pool in pools.items() if pool.weight}

    def _has_moved(self, pool: _Pool) -> bool:
        is_high = pool.mean > self._healthy_up_to
        return is_high and self._shift(pool) > _MOVED_SIGMAS * self._noise(pool)

    def _measure(self, name: str, baseline: float) -> _Pool:
        weight, total, m2, *_ = self._moments[name]
        return _Pool(1, weight, total, baseline * weight, m2, self._parts[name].independent_samples)

    def _pool(self, names: Iterable[str]) -> _Pool:
        return _Pool(*map(sum, zip(*(self._pools[name] for name in names), strict=True)))

    def _change(self, pool: _Pool) -> float:
        """In the metric's own units, with worse being higher."""
        return self._detector.sign * (pool.mean - pool.baseline)

    def _shift(self, pool: _Pool, value: float | None = None) -> float:
        """The same on the detector's stabilised scale, of the pool's mean or another `value`."""
        scaled = self._detector.scaled
        level = pool.mean if value is None else value
        return scaled(level, pool.samples) - scaled(pool.baseline, pool.samples)

    def _step_to_step_noise(self) -> float:
        """How far a typical part wandered before the change."""
        deviations = []
        for name, part in self._parts.items():
            if len(part.before) > 1:
                pool = self._measure(name, _mean(part.before))
                spread = math.hypot(*(self._shift(pool, mean) for mean in part.before))
                deviations.append(spread / math.sqrt(len(part.before) - 1))
        return median(deviations) if deviations else 0.0

    def _noise(self, pool: _Pool) -> float:
        """The standard deviation of a pool's `_shift`."""
        error = math.sqrt(max(0.0, pool.m2)) / pool.weight
        if self._detector.scale == "share":
            sampling = self._baseline_noise * noise_floor("share", pool.samples)
        elif self._detector.scale == "log":
            sampling = max(_LOG_NOISE, error / pool.mean if pool.mean > 0 else 0.0)
        else:
            sampling = max(error, 0.05 * abs(pool.mean), 0.05 * abs(pool.baseline), 1e-12)
        return max(sampling, self._wander / math.sqrt(pool.parts))

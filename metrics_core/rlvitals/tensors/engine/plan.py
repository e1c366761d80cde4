"""Turn a `Correction` into one kernel, which computes only the planes that its rules read."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlvitals.corrections.config import Correction, Reject, Weights
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.tensors.engine.kernels import Slot, constant, flag
from rlvitals.tensors.engine.rows import Array
from rlvitals.tensors.engine.table import Kernel, Planes, Slots
from rlvitals.tensors.mismatch import MISMATCH, mismatch_planes


class Rule(NamedTuple):
    """A criterion, which keeps a unit whose value lies in `[low, high]`.

    Attributes:
        plane: The kernel's plane that the value comes from.
        reduce: `sum`, `mean` or `max`, or None for a token's own value.
        bounds: The lower and upper bound as the caller gave them.
    """

    name: str
    unit: str
    plane: str
    reduce: str | None
    low: float
    high: float
    bounds: tuple[float | None, float | None]

    @property
    def token_score(self) -> str:
        """The plane that holds a token-level criterion's score."""
        return "abs" if self.plane == "x" else self.plane


class Weighing(NamedTuple):
    """Weights are ratios clamped to `[low, high]`, or zero where they lie outside it."""

    level: str
    zero: bool
    low: float
    high: float


class Plan(NamedTuple):
    """What a call has to do.

    Attributes:
        by_token: The token-level rules. Each has a flag, under its name, of what it keeps.
        by_sequence: The others.
        kept: The flag of the finite tokens that every token-level rule keeps.
        per_token: The weighing, if the kernel does it, into the value `weight`.
    """

    kernel: Kernel
    by_token: tuple[Rule, ...]
    by_sequence: tuple[Rule, ...]
    kept: str
    per_token: Weighing | None
    per_sequence: Weighing | None
    normalize: bool | float


def plan_of(correction: Correction) -> Plan:
    return _plan(correction) if torch.compiler.is_compiling() else _cached_plan(correction)


def log_bound(ratio: float) -> float:
    """Inclusive after rounding too: `log(0.1)` lies just inside `-log(10)`."""
    if not 0 < ratio < math.inf:
        return math.inf if ratio else -math.inf
    return math.log(ratio) + (0.0 if ratio == 1 else math.copysign(2**-50, ratio - 1))


def _plan(correction: Correction) -> Plan:
    rules = [_rule(each) for each in correction.reject]
    by_token = tuple([rule for rule in rules if rule.unit == "token"])
    by_sequence = tuple([rule for rule in rules if rule.unit != "token"])
    weighing = None if correction.weights is None else _weighing(correction.weights)
    per_token = weighing if weighing is not None and weighing.level == "token" else None

    flags = [rule.name for rule in by_token] + ["kept"] * (len(by_token) > 1)
    kept = flags[-1] if flags else "valid"
    flags += ["weighted"] * (per_token is not None and per_token.zero)
    extra = [rule for rule in by_sequence if rule.plane not in MISMATCH.values]
    values = MISMATCH.values if per_token is None else (*MISMATCH.values, "weight")
    peaked = [rule.plane for rule in by_sequence if rule.reduce == "max"]
    images = {name: image for name, image in MISMATCH.images.items() if name not in peaked}
    if per_token is not None and not per_token.zero:
        images["weight"] = partial(_clamped_ratio, per_token.low, per_token.high)
    kernel = Kernel(
        _planes,
        MISMATCH.metrics,
        values=(*[name for name in values if name not in images], *images),
        images=images,
        flags=(*MISMATCH.flags, *flags),
        totals=tuple([rule.plane for rule in extra if rule.reduce != "max"]),
        peaks=tuple([rule.plane for rule in extra if rule.reduce == "max"]),
        scratch=("ratio",),
        borrowed={**MISMATCH.borrowed, "near": "ratio" if per_token is None else "weight"},
    )
    per_sequence = weighing if per_token is None else None
    normalize = correction.weights is not None and correction.weights.normalize
    return Plan(kernel, by_token, by_sequence, kept, per_token, per_sequence, normalize)


_cached_plan = lru_cache(maxsize=64)(_plan)


def _rule(reject: Reject) -> Rule:
    name, criterion = reject.criterion, CRITERIA[reject.criterion]
    lower = 0.0 if reject.lower is None else reject.lower
    upper = math.inf if reject.upper is None else reject.upper
    if criterion.bound == "band":
        low, high = log_bound(lower), log_bound(upper)
    elif criterion.bound == "lower":  # Its plane is negated, so that the worst value is a peak.
        low, high = -math.inf, -log_bound(lower)
    else:
        low, high = -upper if criterion.plane == "x" else -math.inf, upper
    plane = criterion.plane if criterion.plane in MISMATCH.values else name
    if plane == name:  # An infinite value is rejected whatever the bound.
        high = min(high, 3e38)
    reduce = "max" if criterion.reduce in ("min", "extreme") else criterion.reduce
    bounds = _finite(reject.lower), _finite(reject.upper)
    return Rule(name, criterion.unit, plane, reduce, _fit(low), _fit(high), bounds)


def _weighing(weights: Weights) -> Weighing:
    low = 0.0 if weights.lower is None or weights.mode == "truncate" else weights.lower
    high = math.inf if weights.upper is None else _fit(weights.upper)
    return Weighing(weights.level, weights.mode == "zero", float(low), high)


def _clamped_ratio(low: float, high: float, x: Array) -> Array:
    return np.exp(x).clip(low, high)


def _fit(bound: float) -> float:
    """Torch refuses a finite bound that float32 can't hold."""
    return float(bound) if abs(bound) <= 3e38 else math.copysign(math.inf, bound)


def _finite(bound: float | None) -> float | None:
    return None if bound is None or bound > 1e308 else float(bound)


def _planes(slots: Slots, mask: Tensor, logp: Tensor, rollout_logp: Tensor, *rest: Any) -> Planes:
    """`rest` is `token_kl`, if a rule reads it, and then the token-level rules and weighing."""
    *token_kl, by_token, weighing = rest
    planes = mismatch_planes(slots, mask, logp, rollout_logp)
    valid = planes["valid"]
    for rule in by_token:
        inside = _inside(planes[rule.plane], rule.low, rule.high, slots[rule.name])
        planes[rule.name] = inside.mul_(valid)
    if len(by_token) > 1:
        planes["kept"] = valid
        for rule in by_token:
            planes["kept"] = torch.mul(planes["kept"], planes[rule.name], out=slots["kept"])
    if weighing is not None and weighing.zero:
        band = log_bound(weighing.low), log_bound(weighing.high)
        planes["weighted"] = _inside(planes["x"], *band, slots["weighted"]).mul_(valid)
        planes["weight"] = torch.mul(planes["ratio"], planes["weighted"], out=slots["weight"])
    elif weighing is not None:
        weight = torch.clamp(planes["ratio"], weighing.low, weighing.high, out=slots["weight"])
        planes["weight"] = weight.mul_(valid)
    if "veto" in slots:
        gap = torch.sub(rollout_logp, logp, out=slots["veto"]).abs_()
        planes["veto"] = _under(mask, gap, slots["veto"])
    if "veto_low" in slots:
        gap = torch.sub(rollout_logp, logp, out=slots["veto_low"])
        planes["veto_low"] = _under(mask, gap, slots["veto_low"])
    for name in ("seq_max_kl", "seq_mean_kl"):
        if name in slots:  # An unknown KL is no evidence that the sequence is in the trust region.
            kl = torch.where(token_kl[0].abs() < math.inf, token_kl[0], math.inf)
            planes[name] = torch.where(valid > 0, kl, constant(0.0, kl), out=slots[name])
    return planes


def _inside(value: Tensor, low: float, high: float, out: Slot) -> Tensor:
    if low == -math.inf:
        return flag(torch.le, value, high, out)
    return torch.eq(torch.clamp(value, low, high, out=out), value, out=out)


def _under(mask: Tensor, gap: Tensor, out: Slot) -> Tensor:
    """Put -∞ in place of NaN and outside the mask, and leave other infinities as they are."""
    if out is None:
        return torch.where(mask & (gap > -math.inf), gap, -math.inf)
    gap.addcdiv_(constant(0.0, gap), mask)
    return gap.nan_to_num_(-math.inf, math.inf, -math.inf)

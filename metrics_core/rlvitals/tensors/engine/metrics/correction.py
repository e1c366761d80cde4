"""Turn a `Correction` into one kernel, which computes only the planes that its criteria read.

Everything here follows from what a `Criterion` declares, and nothing from its name.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlvitals.corrections.config import Correction, Reject, Weights
from rlvitals.corrections.criteria import CRITERIA
from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.memory import Statistic
from rlvitals.tensors.engine.metrics.mismatch import MISMATCH
from rlvitals.tensors.engine.operators import Planes, Slot, Slots, constant, flag
from rlvitals.tensors.engine.rows import Array

_FLOAT32_MAX = 3e38

# The device finds only maxima. So `max_abs` reads a plane of sizes, and `min` a negated one.
_PLANE_FOR_MAXIMUM = {
    ("log_ratio", "max_abs"): "abs",
    ("unclamped_log_ratio", "max_abs"): "abs_unclamped",
    ("unclamped_log_ratio", "min"): "negated_unclamped",
}
_PLANE = {"log_ratio": "x", "k2": "k2", "k3": "k3", "kl": "kl"}


class CompiledCriterion(NamedTuple):
    """A criterion with its bounds. It keeps a unit whose value lies in `[low, high]`.

    Attributes:
        unit: `token`, `sequence` or `group`.
        plane: The kernel's plane that the value comes from.
        reduce: `sum`, `mean` or `max`, or None for a token's own value.
        given_bounds: The lower and upper bound as the caller gave them, for the histogram.
        kept_flag: The name under which its decisions are stored: 1 for a unit that it keeps.
    """

    name: str
    unit: str
    plane: str
    reduce: str | None
    low: float
    high: float
    given_bounds: tuple[float | None, float | None]
    kept_flag: str


class CompiledWeights(NamedTuple):
    """Weights are ratios clamped to `[low, high]`, or with `zero_outside`, 0 beyond that band."""

    level: str
    zero_outside: bool
    low: float
    high: float

    @property
    def is_bounded(self) -> bool:
        return self.zero_outside or self.low > 0 or self.high < math.inf


class CompiledCorrection(NamedTuple):
    """What one call of `correct` has to do.

    Attributes:
        token_criteria: The kernel applies these.
        sequence_criteria: Those on sequences and groups, which are applied to its outputs.
        kept_flag: The flag of the finite tokens that every token-level criterion keeps.
        token_weights: Set if the kernel computes the weights, as the value `weight`.
        sequence_weights: Set if they are computed from its outputs instead.
    """

    kernel: Kernel
    token_criteria: tuple[CompiledCriterion, ...]
    sequence_criteria: tuple[CompiledCriterion, ...]
    kept_flag: str
    token_weights: CompiledWeights | None
    sequence_weights: CompiledWeights | None
    normalize: bool | float


def compile_correction(correction: Correction) -> CompiledCorrection:
    """The result is cached, except under `torch.compile`, which can't trace a cache."""
    return _compile(correction) if torch.compiler.is_compiling() else _compile_cached(correction)


def score_plane(criterion: CompiledCriterion) -> str:
    """For a token-level criterion, the plane that its histogram counts."""
    return "abs" if criterion.plane == "x" else criterion.plane


def log_bound(ratio: float) -> float:
    """The log of a bound on a ratio, widened so that rounding keeps the bound inclusive.

    Otherwise `log(0.1)` would lie just inside `-log(10)`.
    """
    if not 0 < ratio < math.inf:
        return math.inf if ratio else -math.inf
    return math.log(ratio) + (0.0 if ratio == 1 else math.copysign(2**-50, ratio - 1))


def _compile(correction: Correction) -> CompiledCorrection:
    criteria = [_compile_criterion(each) for each in correction.reject]
    on_tokens = tuple([each for each in criteria if each.unit == "token"])
    on_sequences = tuple([each for each in criteria if each.unit != "token"])
    weights = None if correction.weights is None else _compile_weights(correction.weights)
    token_weights = weights if weights is not None and weights.level == "token" else None
    kept_flags = [each.kept_flag for each in on_tokens]
    if len(on_tokens) > 1:
        kept_flags.append("kept")
    return CompiledCorrection(
        _kernel(kept_flags, on_sequences, token_weights),
        on_tokens,
        on_sequences,
        kept_flags[-1] if kept_flags else "valid",
        token_weights,
        weights if token_weights is None else None,
        correction.weights is not None and correction.weights.normalize,
    )


_compile_cached = lru_cache(maxsize=64)(_compile)


def _compile_criterion(reject: Reject) -> CompiledCriterion:
    criterion = CRITERIA[reject.criterion]
    reduce: str | None
    if criterion.reduce == "max_abs" or criterion.reduce == "min":
        plane, reduce = _PLANE_FOR_MAXIMUM[criterion.quantity, criterion.reduce], "max"
    else:
        plane, reduce = _PLANE[criterion.quantity], criterion.reduce

    lower = 0.0 if reject.lower is None else reject.lower
    upper = math.inf if reject.upper is None else reject.upper
    if criterion.bound == "band":
        low, high = log_bound(lower), log_bound(upper)
    elif criterion.bound == "lower":  # Its plane is negated, so its bound is too.
        low, high = -math.inf, -log_bound(lower)
    else:
        low, high = -upper if plane == "x" else -math.inf, upper
    if plane not in MISMATCH.values:  # It may hold ∞, which even an infinite bound rejects.
        high = min(high, _FLOAT32_MAX)
    given = _finite_or_none(reject.lower), _finite_or_none(reject.upper)
    low, high = _fit_float32(low), _fit_float32(high)
    name = reject.criterion
    return CompiledCriterion(
        name, criterion.unit, plane, reduce, low, high, given, "kept_by_" + name
    )


def _compile_weights(weights: Weights) -> CompiledWeights:
    low = 0.0 if weights.lower is None else weights.lower
    high = math.inf if weights.upper is None else _fit_float32(weights.upper)
    return CompiledWeights(weights.level, weights.mode == "zero", low, high)


def _kernel(
    kept_flags: list[str],
    sequence_criteria: Sequence[CompiledCriterion],
    token_weights: CompiledWeights | None,
) -> Kernel:
    """The mismatch kernel, with the planes and outputs that this correction adds."""
    values, flags = [*MISMATCH.values], [*MISMATCH.flags, *kept_flags]
    aliases = {**MISMATCH.aliases}
    # A maximum that decides the mask is needed on the device, so the host can't derive it.
    decisive = [each.plane for each in sequence_criteria if each.reduce == "max"]
    derived = {name: f for name, f in MISMATCH.derived_maxima.items() if name not in decisive}
    extra_outputs: list[tuple[Statistic, str]] = []
    for each in sequence_criteria:
        output: tuple[Statistic, str] = ("max" if each.reduce == "max" else "sum", each.plane)
        if each.plane not in values and output not in extra_outputs:
            extra_outputs.append(output)
    if token_weights is not None:
        values.append("weight")
        aliases["near_zero"] = "weight"  # It would overwrite the ratio, which the weights need.
        if token_weights.is_bounded:
            flags.append("beyond_bounds")
        if not token_weights.zero_outside:
            derived["weight"] = partial(_clamped_ratio, token_weights.low, token_weights.high)
    return Kernel(
        "correct",
        _planes,
        MISMATCH.metrics,
        values=tuple(values),
        flags=tuple(flags),
        derived_maxima=derived,
        extra_outputs=tuple(extra_outputs),
        scratch=MISMATCH.scratch,
        aliases=aliases,
    )


def _planes(slots: Slots, mask: Tensor, logp: Tensor, rollout_logp: Tensor, *rest: Any) -> Planes:
    """`rest` is `token_kl`, if a criterion reads it, then the token-level criteria and weights."""
    *token_kl, criteria, weights = rest
    planes = MISMATCH.compute(slots, mask, logp, rollout_logp)
    valid, ratio = planes["valid"], planes["ratio"]
    for each in criteria:
        inside = _inside(planes[each.plane], each.low, each.high, slots[each.kept_flag])
        planes[each.kept_flag] = inside.mul_(valid)
    if len(criteria) > 1:
        planes["kept"] = valid
        for each in criteria:
            planes["kept"] = torch.mul(planes["kept"], planes[each.kept_flag], out=slots["kept"])

    if weights is not None and weights.is_bounded:
        band = log_bound(weights.low), log_bound(weights.high)
        planes["beyond_bounds"] = _beyond(planes["x"], *band, valid, slots["beyond_bounds"])
    if weights is not None and weights.zero_outside:
        within = torch.gt(valid, planes["beyond_bounds"], out=slots["weight"])
        planes["weight"] = torch.mul(ratio, within, out=slots["weight"])
    elif weights is not None:
        weight = torch.clamp(ratio, weights.low, weights.high, out=slots["weight"])
        planes["weight"] = weight.mul_(valid)

    # These planes have a slot only if a criterion reads them.
    if "abs_unclamped" in slots:
        out = slots["abs_unclamped"]
        size = torch.sub(rollout_logp, logp, out=out).abs_()
        planes["abs_unclamped"] = _masked_for_max(size, mask, out)
    if "negated_unclamped" in slots:
        out = slots["negated_unclamped"]
        negated = torch.sub(rollout_logp, logp, out=out)
        planes["negated_unclamped"] = _masked_for_max(negated, mask, out)
    if "kl" in slots:  # An unknown KL is no evidence that the sequence is in the trust region.
        kl = torch.where(token_kl[0].abs() < math.inf, token_kl[0], math.inf)
        planes["kl"] = torch.where(valid > 0, kl, constant(0.0, kl), out=slots["kl"])
    return planes


def _inside(value: Tensor, low: float, high: float, out: Slot) -> Tensor:
    """A flag for `low ≤ value ≤ high`."""
    if low == -math.inf:
        return flag(torch.le, value, high, out)
    return torch.eq(torch.clamp(value, low, high, out=out), value, out=out)


def _beyond(x: Tensor, low: float, high: float, valid: Tensor, out: Slot) -> Tensor:
    """A flag for the valid tokens whose `x` lies outside `[low, high]`. The others have `x = 0`."""
    if low == -math.inf:
        beyond = flag(torch.gt, x, high, out)
    else:
        beyond = torch.ne(torch.clamp(x, low, high, out=out), x, out=out)
    return beyond if low <= 0 <= high else beyond.mul_(valid)


def _masked_for_max(value: Tensor, mask: Tensor, out: Slot) -> Tensor:
    """Put -∞ in place of NaN and outside the mask, and leave other infinities as they are."""
    if out is None:
        return torch.where(mask & (value > -math.inf), value, -math.inf)
    value.addcdiv_(constant(0.0, value), mask)  # Adds 0/1 inside the mask, and 0/0 outside it.
    return value.nan_to_num_(-math.inf, math.inf, -math.inf)


def _clamped_ratio(low: float, high: float, x: Array) -> Array:
    return np.exp(x).clip(low, high)


def _fit_float32(bound: float) -> float:
    """Torch refuses a finite bound that float32 can't hold, so such a bound becomes infinite."""
    return float(bound) if abs(bound) <= _FLOAT32_MAX else math.copysign(math.inf, bound)


def _finite_or_none(bound: float | None) -> float | None:
    return None if bound is None or bound > 1e308 else float(bound)

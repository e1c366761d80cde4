"""How to correct for the gap between sampler and trainer: by weights, and by rejection."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from rlvitals.corrections import verl_config
from rlvitals.corrections.criteria import CRITERIA


@dataclass(frozen=True)
class Weights:
    """Importance weights, from the ratio `ρ = e^x` of the trainer's probability to the sampler's.

    Attributes:
        level: `token` is ρ, `sequence` its product over a sequence, and `geometric` `e^mean(x)`.
        upper: None is no bound. `lower` likewise.
        mode: `truncate` caps at `upper`, `clip` clamps into the band, `zero` gives 0 outside it.
        normalize: True divides by this call's mean weight, so it is for whole batches. A number
            divides by that number.
    """

    level: Literal["token", "sequence", "geometric"]
    upper: float | None = None
    lower: float | None = None
    mode: Literal["truncate", "clip", "zero"] = "truncate"
    normalize: bool | float = False

    def __post_init__(self) -> None:
        _check_choice("weight level", self.level, ("token", "sequence", "geometric"))
        _check_choice("weight mode", self.mode, ("truncate", "clip", "zero"))
        _set_bounds(self, "Weights", self.lower, self.upper)
        if self.upper == 0:
            raise ValueError("Weights has upper=0, which zeroes every weight. Try upper=2.")
        if self.mode == "truncate" and self.lower is not None:
            raise ValueError('mode="truncate" has no lower bound. Use mode="clip" or mode="zero".')
        if self.mode != "truncate" and self.lower is None and self.upper is None:
            raise ValueError(f"mode={self.mode!r} needs a band. Give lower=, upper= or both.")
        if not isinstance(self.normalize, bool):
            if not (isinstance(self.normalize, Real) and 0 < self.normalize < math.inf):
                raise ValueError(
                    f"normalize is {self.normalize!r}. Give True, False or a positive number."
                )
            object.__setattr__(self, "normalize", float(self.normalize))

    def __eq__(self, other: object) -> bool:
        """In Python `True == 1.0`, but as `normalize` they mean different things."""
        return isinstance(other, Weights) and repr(self) == repr(other)


@dataclass(frozen=True)
class Reject:
    """Keep only what is within these bounds, which are inclusive.

    For `token_ratio`, `seq_ratio` and `geo_ratio`, `lower` defaults to `1/upper`. `veto_low` takes
    only `lower`, and every other criterion only `upper`.
    """

    criterion: str
    upper: float | None = None
    lower: float | None = None

    def __post_init__(self) -> None:
        name = self.criterion
        if isinstance(name, str) and name in verl_config.RATIO_CRITERIA:
            raise ValueError(
                f"{name} is verl's name, and its band bounds 1/ρ. Use Correction.from_verl, or "
                f"{verl_config.RATIO_CRITERIA[name]} with a band on ρ."
            )
        _check_choice("criterion", name, CRITERIA)
        _set_bounds(self, name, self.lower, self.upper)
        bound = CRITERIA[name].bound
        needed, other = ("lower", "upper") if bound == "lower" else ("upper", "lower")
        if bound != "band" and getattr(self, other) is not None:
            raise ValueError(f"{name} takes no {other} bound. Give only {needed}=.")
        if self.upper is None and self.lower is None:
            raise ValueError(f"{name} needs a threshold. Give {needed}=.")
        if bound == "band" and self.upper is not None:
            if self.upper == 0 or (self.lower is None and self.upper < 1):
                raise ValueError(
                    f"{name} bounds a ratio, which is 1 when sampler and trainer agree, so "
                    f"upper={self.upper} leaves no band. Try upper={1 + self.upper or 2}."
                )
            _set_bounds(
                self, name, 1 / self.upper if self.lower is None else self.lower, self.upper
            )


@dataclass(frozen=True)
class Correction:
    """Weights and rejection, which are independent. A kept token passes every criterion."""

    weights: Weights | None = None
    reject: Sequence[Reject] = ()

    def __post_init__(self) -> None:
        given: Any = self.reject or ()
        rejects = tuple(given) if isinstance(given, Collection) else (given,)
        if not isinstance(self.weights, Weights | None):
            raise TypeError('weights must be a Weights, such as Weights("token", upper=2).')
        if not all(isinstance(each, Reject) for each in rejects):
            raise TypeError('reject must be a list such as [Reject("seq_mean_k3", upper=0.01)].')
        names = [each.criterion for each in rejects]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is given twice. Give it once, with the stricter bounds.")
        object.__setattr__(self, "reject", rejects)

    @classmethod
    def preset(cls, name: str) -> Correction:
        """The weights and rejection of a preset, by its verl name."""
        if name == "decoupled_k1_rs":  # verl's own criteria can't express it.
            return cls(reject=[Reject("seq_abs_k1", upper=0.001)])
        _check_choice("preset", name, [*verl_config.PRESETS, "decoupled_k1_rs"])
        return cls.from_verl(verl_config.PRESETS[name])

    @classmethod
    def from_verl(cls, mapping: Mapping[str, Any]) -> Correction:
        """Translate verl's `algorithm.rollout_correction`. Keys that are not ours are ignored."""
        weights = verl_config.weights(mapping)
        return cls(
            None if weights is None else Weights(**weights),
            [Reject(**each) for each in verl_config.rejects(mapping)],
        )


def _check_choice(what: str, name: str, choices: Collection[str]) -> None:
    if not isinstance(name, str) or name not in choices:
        close = difflib.get_close_matches(str(name), list(choices), n=1)
        guess = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(f"{name!r} is not a {what}. {guess}Use one of: {', '.join(choices)}.")


def _set_bounds(rule: Weights | Reject, name: str, lower: Any, upper: Any) -> None:
    for side, value in (("lower", lower), ("upper", upper)):
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and value >= 0):
            raise ValueError(f"{name} has {side}={value!r}. Give a number that is not negative.")
        object.__setattr__(rule, side, None if value is None else float(value))
    if lower == math.inf or (lower is not None and upper is not None and lower > upper):
        raise ValueError(f"{name} has lower={lower} and upper={upper}. Make lower the smaller.")

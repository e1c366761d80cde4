"""How a step's phases add up. The rule on slow steps and the route `/v1/time` both use this."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlvitals.phases import SECONDS_PREFIX, STEP_SECONDS, USUAL_ORDER, is_occasional


def phase_name(metric: str) -> str:
    return metric.removeprefix(SECONDS_PREFIX)


def timed_metrics(metrics: Iterable[str]) -> list[str]:
    """Those that are times, in a step's usual order, with the user's own names before the saves."""

    def order(metric: str) -> tuple[bool, int, str]:
        place = usual_place(metric)
        return is_occasional(metric), len(USUAL_ORDER) if place is None else place, metric

    return sorted((name for name in metrics if name.startswith(SECONDS_PREFIX)), key=order)


def usual_place(metric: str) -> int | None:
    """Where in a step this phase comes. None for a name of the user's own."""
    name = phase_name(metric)
    return USUAL_ORDER.index(name) if name in USUAL_ORDER else None


def step_time(seconds: Mapping[str, float]) -> float:
    """A step's length, from its metrics: `seconds/step`, or failing that the sum of its phases."""
    phases = sum(value for name, value in seconds.items() if name != STEP_SECONDS)
    whole = seconds.get(STEP_SECONDS, phases)
    return float(step_time_of(whole, phases, _occasional_time(seconds)))


def step_time_of(whole: Any, phases: Any, occasional: Any) -> Any:
    """The same from the whole, the phases' sum and that of the occasional ones, or arrays of them.

    Some trainers save and evaluate outside what they call the step, so those phases lengthen it
    if they don't fit inside. Any other phases that don't fit ran side by side.
    """
    return np.maximum(whole, np.minimum(phases, whole + occasional))


def working_time(seconds: Mapping[str, float]) -> float:
    """A step's length without its saves and evaluations."""
    return step_time(seconds) - _occasional_time(seconds)


def untimed(seconds: Mapping[str, float]) -> float:
    """The part of a step that is in none of its phases."""
    phases = sum(value for name, value in seconds.items() if name != STEP_SECONDS)
    return max(0.0, step_time(seconds) - phases)


def _occasional_time(seconds: Mapping[str, float]) -> float:
    return sum(value for name, value in seconds.items() if is_occasional(name))

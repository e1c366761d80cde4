"""Advantages within groups of rollouts, in which a failed rollout never moves a baseline."""

import inspect
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvitals.devices.placement import to_device, widest_float
from rlvitals.stats import Stats
from rlvitals.tensors.engine.groups import Groups, group_index, group_maxima, group_sums
from rlvitals.tensors.engine.layouts import unpack
from rlvitals.tensors.engine.metrics.rewards import RewardStats

_ESTIMATORS = ("grpo", "dr_grpo", "rloo")


@dataclass(frozen=True, eq=False)
class Advantages:
    """What `group_advantages` gives, on the rewards' device.

    Attributes:
        advantages: `[rollouts]`, in float32 unless the rewards were a float64 tensor or array.
        valid: `[rollouts]` bool: false for an invalid rollout, and in a group with too few others.
        stats: `reward`, `invalid_fraction` and `zero_advantage_fraction`.
    """

    advantages: Tensor
    valid: Tensor
    stats: Stats


def group_advantages(
    rewards: Any,
    groups: Groups,
    *,
    episodes: Groups | None = None,
    valid: Any = None,
    metadata: Mapping[str, Any] | None = None,
    estimator: str | Callable[..., Any] = "grpo",
    min_group_size: int = 2,
    eps: float = 1e-6,
) -> Advantages:
    """Compare each reward with the others of its group, which must be whole in this call.

    An advantage is positive for a rollout that did better than its group's mean.

    Args:
        rewards: One per rollout, as a tensor, array or list. None, NaN and ±∞ mark it invalid.
        groups: An id per rollout: any integers or strings.
        episodes: An id per row, if an episode's turns are separate rows. Rows of one group with
            the same id are one rollout: they share a reward, count once, and each get its
            advantage. If one of them is invalid, all are. The last stands for the episode in
            `metadata` and under a label.
        valid: False where a rollout failed for reasons that are not the policy's. An invalid
            rollout gets advantage 0 and enters no baseline.
        metadata: Columns with a value per rollout, for your own estimator.
        estimator: `grpo`, `(r - mean) / (sample std + eps)`; `dr_grpo`, `r - mean`; `rloo`, `r`
            minus the others' mean; or a function `(rewards, groups) -> advantages`. That gets
            tensors of only the rollouts that count, with the groups numbered from 0, and their
            rows of `metadata` if it declares that parameter or `**kwargs`. Selecting them waits
            for the device, which the named estimators never do.
        min_group_size: A group with fewer valid rollouts gets advantage 0.
        eps: Added to the standard deviation in `grpo`.
    """
    _check_options(estimator, min_group_size, eps)
    dtype = torch.float32
    if getattr(rewards, "dtype", None) in (torch.float64, np.float64):
        dtype = torch.float64
    given = _column("rewards", rewards)
    _check_metadata(metadata, len(given))
    index = group_index(groups, len(given), given.device)
    values = given.to(widest_float(given.device))
    is_valid = values.isfinite()
    if valid is not None:
        flags = _column("valid", valid, len(given))
        flags = flags.bool() & ~flags.isnan()
        is_valid &= to_device(flags, given.device)

    last_rows = counted = None
    if episodes is not None:
        last_rows, counted, is_valid = _one_row_per_episode(episodes, index, values, is_valid)

    size = group_sums(is_valid.long(), index)
    usable = is_valid & (size >= min_group_size)
    # Measured from their group's best, equal rewards are exactly 0, whatever their mean rounds to.
    best = group_maxima(torch.where(is_valid, values, -math.inf), index)
    gaps = torch.where(usable, values - best, 0.0)
    teaches = usable & (group_sums(gaps, index) < 0)
    if isinstance(estimator, str):
        advantages = _built_in_estimate(estimator, gaps, index, size, teaches, eps).to(dtype)
    else:
        advantages = _custom_estimate(estimator, values.to(dtype), index, usable, metadata or {})
    measured = RewardStats(torch.where(is_valid, values, math.nan), teaches, counted)
    if last_rows is not None:
        advantages, usable = advantages[last_rows], usable[last_rows]
    return Advantages(advantages, usable, Stats(measured))


def _one_row_per_episode(
    episodes: Groups, groups: Tensor, rewards: Tensor, is_valid: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Let each episode's last row stand for it.

    Returns:
        For each row: its episode's last row, whether it is that row, and whether it is the last row
        of a valid episode.
    """
    count, device = len(rewards), rewards.device
    ids = group_index(episodes, count, device, "episodes")
    index = group_index(groups * count + ids, count, device)  # Ids may start anew in each group.
    rows = torch.arange(count, device=device)
    last_rows = group_maxima(rows.to(rewards.dtype), index).long()
    all_valid = group_sums((~is_valid).long(), index) == 0
    differs = all_valid & (rewards != rewards[last_rows])
    readable = differs.is_cpu and type(differs) is Tensor and not torch.compiler.is_compiling()
    if readable and (found := np.flatnonzero(differs.numpy())).size:
        row, last = int(found[0]), int(last_rows[found[0]])
        raise ValueError(
            f"Rows {row} and {last} are of one episode, but have the rewards {rewards[row].item()} "
            f"and {rewards[last].item()}. Give every row its episode's whole reward."
        )
    # Raising would wait for a device, so there such an episode counts as invalid.
    agrees = group_sums(differs.long(), index) == 0
    is_last = rows == last_rows
    return last_rows, is_last, is_last & all_valid & agrees


def _built_in_estimate(
    name: str, gaps: Tensor, index: Tensor, size: Tensor, teaches: Tensor, eps: float
) -> Tensor:
    centred = torch.where(teaches, gaps - group_sums(gaps, index) / size, 0.0)
    if name == "grpo":
        centred = centred / ((group_sums(centred.square(), index) / (size - 1)).sqrt() + eps)
    elif name == "rloo":
        centred = centred * size / (size - 1)
    return torch.where(teaches, centred, 0.0)


def _custom_estimate(
    estimator: Callable[..., Any],
    rewards: Tensor,
    index: Tensor,
    usable: Tensor,
    metadata: Mapping[str, Any],
) -> Tensor:
    advantages, rows = torch.zeros_like(rewards), usable.nonzero()[:, 0].tolist()
    if not rows:
        return advantages
    extra = {}
    if _takes_metadata(estimator):
        extra["metadata"] = {name: _select(column, rows) for name, column in metadata.items()}
    _, groups = torch.unique(index[rows], return_inverse=True)
    result = estimator(rewards[rows], groups, **extra)
    result = _column("The estimator's result", result, len(rows)).to(advantages)
    if not result.isfinite().all():
        raise ValueError(
            "The estimator gave a NaN or infinite advantage. Make it return a finite number for "
            "every rollout, also in a group of equal rewards."
        )
    advantages[rows] = result
    return advantages


def _takes_metadata(estimator: Callable[..., Any]) -> bool:
    function = estimator.forward if isinstance(estimator, torch.nn.Module) else estimator
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in function may have no signature.
        return False
    return any(each.name == "metadata" or each.kind is each.VAR_KEYWORD for each in parameters)


def _select(column: Any, rows: list[int]) -> Any:
    if isinstance(column, Tensor | np.ndarray):
        return column[rows]
    values = list(column)  # By position, also where indexing would go by label.
    return [values[row] for row in rows]


def _column(name: str, values: Any, rollouts: int | None = None) -> Tensor:
    if values is None:
        raise TypeError(f"{name} is None. Give one number per rollout.")
    column = unpack(name, values)
    shape = tuple(column.data.shape)
    if not column.is_dense() or not shape or shape[1:] not in ((), (1,)):
        found = f"shape {shape}" if column.is_dense() else "several values per rollout"
        raise ValueError(f"{name} has {found}. Flatten or sum it to one number per rollout.")
    if rollouts not in (None, shape[0]):
        raise ValueError(f"{name} has {shape[0]} values. Give one for each of {rollouts} rollouts.")
    return column.data.flatten()


def _check_metadata(metadata: object, rollouts: int) -> None:
    if not isinstance(metadata, Mapping | None):
        raise TypeError('Give metadata as columns by name, as in {"length": [12, 40]}.')
    for name, column in (metadata or {}).items():
        listed = isinstance(column, Sized) and not isinstance(column, str | bytes | Mapping)
        if not listed or getattr(column, "ndim", 1) == 0 or len(column) != rollouts:
            raise ValueError(
                f"metadata[{name!r:.80}] is not a column of {rollouts} values. Give a list, array "
                "or tensor with one value per rollout."
            )


def _check_options(estimator: object, min_group_size: object, eps: object) -> None:
    if not callable(estimator) and estimator not in _ESTIMATORS:
        raise ValueError(
            f"estimator is {estimator!r:.80}. Choose one of {', '.join(_ESTIMATORS)}, or give a "
            "function (rewards, groups) -> advantages."
        )
    if not isinstance(min_group_size, Integral) or min_group_size < 1:
        raise ValueError(f"min_group_size is {min_group_size!r:.80}. Give an integer from 1 up.")
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps!r:.80}. Give a finite number from 0 up, such as 1e-6.")

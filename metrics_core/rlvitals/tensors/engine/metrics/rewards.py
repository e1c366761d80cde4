"""Rewards, and the rollouts that teach nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rlvitals.devices.results import DeviceResult
from rlvitals.readings import Readings
from rlvitals.tensors.engine.breakdown import to_readings
from rlvitals.tensors.engine.labels import Labels
from rlvitals.tensors.engine.measurements import (
    TensorMeasurement,
    batch_numbers,
    joined,
    joined_flags,
)
from rlvitals.tensors.engine.rows import singles


class RewardStats(TensorMeasurement):
    """What `group_advantages` measured.

    Args:
        rewards: `[rollouts]`, NaN for an invalid one.
        teaches: `[rollouts]` bool: true for a valid rollout in a group whose rewards differ.
        counted: `[rollouts]` bool: true for the one row that stands for each episode, if given.
    """

    def __init__(self, rewards: Tensor, teaches: Tensor, counted: Tensor | None) -> None:
        super().__init__("group_advantages", len(rewards), DeviceResult(rewards, teaches, counted))

    def read_together(
        self, alike: Sequence[RewardStats], labels: Sequence[Labels] = ()
    ) -> Readings:
        given, teaches, flags = zip(*[each._result.to_host() for each in alike], strict=True)
        rewards, counted = joined(given), joined_flags(flags, given)
        invalid = np.isnan(rewards)
        metrics = {
            "reward": singles(rewards, ~invalid),
            "invalid_fraction": singles(invalid.astype(np.float64), counted),
            "zero_advantage_fraction": singles(1 - joined(teaches), counted),
        }
        return to_readings(metrics, batch_numbers(alike), labels)

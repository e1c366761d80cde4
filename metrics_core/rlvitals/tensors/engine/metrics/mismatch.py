"""The gap between sampler and trainer, from `x = logp - rollout_logp`, and the mask rate.

`correct` builds on the kernel `MISMATCH`, so it reports whatever is added here.
"""

import numpy as np
import torch
from torch import Tensor

from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.operators import (
    Planes,
    Slots,
    flag,
    host_k2,
    host_k3,
    log_ratio,
)
from rlvitals.tensors.engine.rows import Array, RowSummaries, SequenceTable, fraction


def _mismatch(slots: Slots, mask: Tensor, logp: Tensor, rollout_logp: Tensor) -> Planes:
    return add_mismatch_planes(slots, log_ratio(slots, mask, logp, rollout_logp))


def add_mismatch_planes(slots: Slots, planes: Planes) -> Planes:
    """`planes` are those of `log_ratio`."""
    planes["abs"] = torch.abs(planes["x"], out=slots["abs"])
    planes["saturated"] = torch.ne(planes["x"], planes["unclamped"], out=slots["saturated"])
    return planes


def _mismatch_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return {
        "k3": table.values["k3"],
        "k1": table.values["x"].negated(),
        "k2": table.values["k2"],
        "abs_log_ratio": table.values["abs"],
        "saturated_fraction": table.fraction(table.counts["saturated"]),
    }


def _rejection(slots: Slots, mask: Tensor, kept: Tensor) -> Planes:
    return {"rejected": flag(torch.eq, kept, 0.0, slots["rejected"]).mul_(mask)}


def _rejection_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return rejection_rates(table.counts["rejected"], table.counts["mask"])


def rejection_rates(rejected: Array, tokens: Array) -> dict[str, RowSummaries]:
    """From each sequence's number of rejected tokens, and of all its tokens."""
    return {
        "rejection_fraction": fraction(rejected, tokens),
        "seq_rejection_fraction": fraction(np.sign(rejected), np.sign(tokens)),
    }


MISMATCH = Kernel(
    "mismatch_stats",
    _mismatch,
    _mismatch_metrics,
    values=("x", "abs", "k2", "k3"),
    derived_maxima={"abs": np.abs, "k2": host_k2, "k3": host_k3},
    flags=("valid", "saturated"),
    scratch=("ratio",),
    aliases={"unclamped": "saturated", "series": "abs", "near_zero": "ratio"},
)
REJECTION = Kernel("rejection_stats", _rejection, _rejection_metrics, flags=("rejected",))

"""The critic's clipped loss."""

import torch
from torch import Tensor

from rlvitals.tensors.engine.kernel import Kernel
from rlvitals.tensors.engine.operators import Planes, Slots, finite
from rlvitals.tensors.engine.rows import RowSummaries, SequenceTable


def _critic(
    slots: Slots, mask: Tensor, values: Tensor, old_values: Tensor, returns: Tensor, clip: float
) -> Planes:
    # `old + clamp(values - old)` would round, and so seem to clip a value inside the band.
    low = torch.sub(old_values, clip, out=slots["loss"])
    high = torch.add(old_values, clip, out=slots["clipped"])
    clipped_error = torch.clamp(values, low, high, out=slots["loss"]).sub_(returns).abs_()
    error = torch.sub(values, returns, out=slots["valid"]).abs_()
    clipped = torch.gt(clipped_error, error, out=slots["clipped"])
    raw = torch.maximum(clipped_error, error, out=slots["valid"]).square_().mul_(0.5).div_(mask)
    # Dividing by the mask made the padding non-finite, so `finite` drops it.
    loss, valid = finite(raw, slots["loss"], slots["valid"])
    return {"loss": loss, "valid": valid, "clipped": clipped.mul_(valid)}


def _critic_metrics(table: SequenceTable) -> dict[str, RowSummaries]:
    return {
        "value_loss": table.values["loss"],
        "value_clipfrac": table.fraction(table.counts["clipped"]),
    }


CRITIC = Kernel(
    "value_stats", _critic, _critic_metrics, values=("loss",), flags=("valid", "clipped")
)

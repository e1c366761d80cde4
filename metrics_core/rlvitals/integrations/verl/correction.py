"""What verl's rollout correction did. It runs in the driver, or in bypass mode in the workers."""

from rlvitals.integrations.verl.hooks import Call
from rlvitals.stats import Stats
from rlvitals.tensors.measure import measure
from rlvitals.tensors.mismatch import mismatch_stats, rejection_stats


def correction_stats(call: Call) -> Stats:
    """Measure a call of `compute_rollout_correction_and_rejection_mask`, under its input mask."""
    mask = call["response_mask"]
    weighted, kept, _ = call.result
    stats = mismatch_stats(call["old_log_prob"], call["rollout_log_prob"], mask)
    stats += rejection_stats(mask, kept)
    if weighted is not None:
        weights = weighted.batch["rollout_is_weights"]
        stats += measure({"is_weight": weights, "zero_weight_fraction": weights == 0}, mask)
    return stats

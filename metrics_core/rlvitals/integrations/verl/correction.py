"""What verl's rollout correction did. It runs in the driver, or in bypass mode in the workers."""

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.patching import PatchedCall


def read_correction(call: PatchedCall) -> MicroBatch:
    """Read a call of `compute_rollout_correction_and_rejection_mask`."""
    weighted, kept, _ = call.result
    return MicroBatch(
        mask=call["response_mask"],
        recomputed_logp=call["old_log_prob"],
        rollout_logp=call["rollout_log_prob"],
        kept=kept,
        weights=None if weighted is None else weighted.batch["rollout_is_weights"],
    )

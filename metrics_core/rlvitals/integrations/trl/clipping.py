"""The clips of GRPO's losses, which TRL and ms-swift write in the same way."""

from typing import TYPE_CHECKING, Any

from rlvitals.integrations.micro_batch import MicroBatch
from rlvitals.integrations.trl.frames import Locals

if TYPE_CHECKING:
    from rlvitals.integrations.trl.callback import StepCallback

CLIP_NAMES = ("is_low_clipped", "is_high_clipped", "is_cispo_clipped", "importance_sampling_level")


def add_clipping(batch: MicroBatch, trainer: Any, local: Locals, callback: "StepCallback") -> None:
    """Describe the loss's clip. `batch.kept` must be set already."""
    is_per_token = trainer.importance_sampling_level == "token"
    # The trainer's sequence ratio includes rejected tokens, and `MicroBatch`'s would not.
    rejects_tokens = batch.kept is not None and batch.kept.shape[1] > 1
    if not (is_per_token or rejects_tokens):
        batch.level = "sequence"
    if "is_cispo_clipped" in local:  # It has no floor, and `epsilon_high` is the cap itself.
        batch.clip = 1.0, max(trainer.epsilon_high - 1, 0.0)
        batch.clipped = batch.clipped_high = local["is_cispo_clipped"]
    elif "is_low_clipped" not in local:
        callback.absent("clipfrac", f"the {trainer.loss_type} loss has no clip.")
    elif is_per_token or not rejects_tokens:
        batch.advantages = local["advantages"]
        # Above the band, `delta` binds only where the advantage is negative, as a dual clip does.
        if (trainer.args.delta or 0) > 1 + trainer.epsilon_high:
            batch.dual_clip = trainer.args.delta
    else:
        low, high = local["is_low_clipped"], local["is_high_clipped"]
        batch.clipped, batch.clipped_low, batch.clipped_high = low | high, low, high

"""The private functions of AReaL's actor that the integration hooks."""

from rlvitals.integrations.seams import Seams

AREAL = Seams("areal")
ACTOR, FUNCTIONAL = "areal.trainer.ppo.actor", "areal.utils.functional.functional"

_SURROGATE = "logprobs", "old_logprobs", "advantages", "loss_mask"
_CLIPPING = (
    "proximal_logprobs",
    "eps_clip",
    "eps_clip_higher",
    "c_clip",
    "importance_sampling_level",
)
_REJECTION = "proximal_logprobs", "old_logprobs", "loss_mask", "cu_seqlens", "config"


def check_seams() -> None:
    """Raise if one has moved. Each is checked with its caller, from the outside in."""
    actor, functional, require = AREAL.module(ACTOR), AREAL.module(FUNCTIONAL), AREAL.require
    ppo, loss = require(actor, "PPOActor"), (actor, "grpo_loss_fn")
    require(ppo, "compute_advantages", "data")
    require(ppo, "_compute_advantages", "data", caller=(ppo, "compute_advantages"))
    require(ppo, "_ppo_update", caller=(ppo, "ppo_update"))
    require(actor, "grpo_loss_fn", "entropy", "input_data", caller=(ppo, "_ppo_update"))
    require(actor, "ppo_actor_loss_fn", *_SURROGATE, *_CLIPPING, caller=loss)
    require(actor, "sapo_loss_fn", *_SURROGATE, caller=loss)
    if hasattr(actor, "cispo_loss_fn"):  # Since 2.0.
        require(actor, "cispo_loss_fn", *_SURROGATE, "proximal_logprobs", caller=loss)
    surrogate = actor, "ppo_actor_loss_fn"
    require(functional, "apply_rejection_sampling", *_REJECTION, caller=surrogate)

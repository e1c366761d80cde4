"""verl's names, as of 0.9.1.

Left out: `critic/rewards/mean` includes the KL penalty, `actor/kl_loss` follows `kl_loss_type`, and
the other losses follow `loss_agg_mode`. Of the timings, `generate_sequences` and `agent_loop/` are
inside `gen`, `generate_async` runs beside the step, and `sync_rollout_weights` is around
`update_weights`.
"""

from rlvitals.dialects.dialect import Dialect
from rlvitals.dialects.plain import rewritten

VERL = Dialect(
    "verl/",
    {
        "actor/pg_clipfrac": "clipfrac",
        "actor/ppo_kl": "policy_k1",
        "actor/entropy": "entropy",
        "critic/score/mean": "reward",
        "critic/vf_clipfrac": "value_clipfrac",
        "response_length/mean": "response_length",
        "response_length/clip_ratio": "truncated_fraction",
        "rollout_corr/k3_kl": "k3",
        "rollout_corr/kl": "k1",
        "rollout_corr/rollout_rs_masked_fraction": "rejection_fraction",
        "rollout_corr/rollout_rs_seq_masked_fraction": "seq_rejection_fraction",
    },
    signature=r"^(actor/(pg_|ppo_kl|entropy$)|critic/(score|rewards|vf_)|rollout_corr/|val-(core|aux)/"
    r"|response_length/(mean|clip_ratio)$|timing_s/)",
    eval_prefix=r"(?=val(-core|-aux)?/)",
    copies={
        r"actor/grad[_ ]norm": "grad_norm",
        "actor/lr": "lr",
        "actor/pg_clipfrac_lower": "clipfrac_dual",
        "actor/entropy_loss": "entropy",  # The mean entropy, before its coefficient.
        "actor/[^/]+/entropy": "entropy",  # Some recipes put a scope in between.
        # Each data source has one core score: `acc` if its reward function gives that.
        r"val-core/(.+)/acc/mean@\d+": r"eval:reward/\1",
        r"val-core/(.+)/reward/mean@\d+": r"eval:reward/\1",
        "val/test_score/(.+)": r"eval:reward/\1",
        # None of these phases is inside another. `step` leaves out `testing`, and in the
        # asynchronous trainers `save_checkpoint` too.
        "timing_s/step": "seconds/step",
        "timing_s/gen": "seconds/generate",
        "timing_s/reward": "seconds/reward",
        "timing_s/old_log_prob": "seconds/logprobs",
        "timing_s/ref": "seconds/reference",
        "timing_s/values": "seconds/values",
        "timing_s/adv": "seconds/advantages",
        "timing_s/update_critic": "seconds/update_critic",
        "timing_s/update_actor": "seconds/update",
        "timing_s/update_weights": "seconds/sync_weights",
        "timing_s/timing_s/param_sync": "seconds/sync_weights",
        "timing_s/save_checkpoint": "seconds/save",
        "timing_s/testing": "seconds/evaluate",
    },
)
VERL_REWRITTEN = rewritten(VERL, r"^(actor|critic|rollout_corr|response_length|val-core)[/_.]")

"""verl's names, as of 0.9.1.

Left out: `critic/rewards/mean` includes the KL penalty, `actor/kl_loss` follows `kl_loss_type`, and
the other losses follow `loss_agg_mode`.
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
    },
)
VERL_REWRITTEN = rewritten(VERL, r"^(actor|critic|rollout_corr|response_length|val-core)[/_.]")

"""TRL's names, as of 1.20.

Left out: `kl` is `ref_k3` only in GRPO without bias correction, and PPO's `policy/approxkl_avg`
counts padding.
"""

from rlvitals.dialects.dialect import Dialect
from rlvitals.dialects.plain import TRANSFORMERS_COPIES, rewritten

TRL = Dialect(
    "trl/",
    {
        "clip_ratio/region_mean": "clipfrac",
        "clip_ratio/high_mean": "clipfrac_high",
        "clip_ratio/low_mean": "clipfrac_low",
        "completions/mean_length": "response_length",
        "completions/clipped_ratio": "truncated_fraction",
        "entropy": "entropy",
        "frac_reward_zero_std": "zero_advantage_fraction",
        "policy/clipfrac_avg": "clipfrac",
        "reward": "reward",
        "sampling/sampling_logp_difference/mean": "abs_log_ratio",
        "val/clipfrac_avg": "value_clipfrac",
    },
    signature=r"^(train/|eval[/_])?(clip_ratio/|completions/|frac_reward_zero_std$|sampling/sampling_"
    r"|(policy|val)/clipfrac_avg$|policy/approxkl_avg$)",
    eval_prefix=r"eval[/_]",
    copies=TRANSFORMERS_COPIES
    | {
        "clip_ratio": "clipfrac",  # With the Liger loss, and in early versions.
        "objective/scores": "reward",  # PPO's, before the KL penalty.
        "step_time": "seconds/step",  # Generation, rewards and gradients, but not the optimizer.
    },
)
TRL_REWRITTEN = rewritten(TRL, r"^(train/)?(completions|clip_ratio)[_.]")

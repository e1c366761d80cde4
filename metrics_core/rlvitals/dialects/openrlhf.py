"""OpenRLHF's names, as of August 2026. `train/reward` and `train/response_length` need no entry.

Left out: `kl` follows the chosen estimator.
"""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN

OPENRLHF = replace(
    PLAIN,
    signature=r"^(train/)?(vllm_kl|ppo_clip_ratio|actor_lr)$",
    copies={
        "vllm_kl": "k1",  # The mean of log q - log p.
        "ppo_kl": "policy_k1",
        "ppo_clip_ratio": "clipfrac",
        "entropy_loss": "entropy",  # The mean entropy, before its coefficient.
        "rollout/reward_mean": "reward",
        "rollout/response_length_mean": "response_length",
        "rollout/truncated_rate": "truncated_fraction",
        "actor_grad_norm": "grad_norm",
        "actor_lr": "lr",
    },
)

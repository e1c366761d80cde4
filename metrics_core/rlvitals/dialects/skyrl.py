"""SkyRL's names, as of August 2026.

Left out: `policy/policy_kl` and `loss/avg_kl` follow `kl_estimator_type`.
"""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN

SKYRL = replace(
    PLAIN,
    signature=r"^(reward/avg_raw_reward$|policy/(policy_entropy$|loss_metrics/|rollout_train_))",
    copies={
        "reward/avg_raw_reward": "reward",
        "generate/avg_assistant_tokens": "response_length",
        "generate/avg_num_tokens": "response_length",  # With the environment's tokens, if any.
        "policy/policy_entropy": "entropy",
        "policy/loss_metrics/clip_ratio": "clipfrac",
        "policy/rollout_train_logprobs_abs_diff_mean": "abs_log_ratio",
        # Shares of sequences. Beside a sequence mask, the outlier mask's own share is left out.
        "policy/loss_metrics/(geo|product)_sequence_mask_masked_ratio": "seq_rejection_fraction",
        "policy/loss_metrics/outlier_seq_masked_ratio": "seq_rejection_fraction",
        "async/staleness_mean": "staleness",  # Counted from when each group was scheduled.
        "policy/grad_norm": "grad_norm",
        "policy/policy_lr": "lr",
        "eval/all/avg_score": "eval:reward",
        "eval/([^/]+)/avg_score": r"eval:reward/\1",
        # Earlier versions'.
        "policy/ppo_clip_ratio": "clipfrac",
        "policy/raw_grad_norm": "grad_norm",
    },
)

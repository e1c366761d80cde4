"""The names of slime and of its fork miles, as of August 2026. Their means are over responses.

Left out: `rollout/rewards` is normalised within each group, and `train/kl_loss` follows
`--kl-loss-type`. Of the timings, `update_weights`, `save_model`, `sleep` and `wake_up` are inside
`train_wait`. So is `rollout`, unless it is asynchronous, and then it overlaps `train`.
"""

from dataclasses import replace

from rlvitals.dialects.dialect import unless_zero
from rlvitals.dialects.plain import PLAIN

SLIME = replace(
    PLAIN,
    signature=r"^(train/(lr-pg_0$|pg_clipfrac$|train_rollout_)|rollout/(raw_reward$|response_len[g/]))",
    copies={
        "rollout/raw_reward": "reward",
        "rollout/response_lengths": "response_length",
        "rollout/response_len/mean": "response_length",
        "rollout/truncated": "truncated_fraction",
        "rollout/truncated_ratio": "truncated_fraction",
        "entropy_loss": unless_zero("entropy"),  # miles measures it only on request.
        "pg_clipfrac": "clipfrac",
        "ppo_kl": "policy_k1",
        "train_rollout_logprob_abs_diff": "abs_log_ratio",
        "mis_k3_kl": "k3",
        "train_rollout_kl": "k3",  # In miles. Each token's is capped at 10.
        "mis_kl": "k1",
        "tis_clipfrac": "weight_truncated_fraction",  # Capped, or under IcePop zeroed.
        "grad_norm": "grad_norm",
        "lr-pg_0": "lr",
        # The step is `train_wait` and `train`, and the other phases here are inside `train`.
        "perf/step_time": "seconds/step",
        "perf/train_wait_time": "seconds/wait",
        "perf/log_probs_time": "seconds/logprobs",
        "perf/ref_log_probs_time": "seconds/reference",
        "perf/teacher_log_probs_time": "seconds/teacher",
        "perf/actor_train_time": "seconds/update",
        # `eval/<data set>` is a mean reward. Others add `-truncated_ratio`, `-pass@1` or `/`.
        r"eval/(?!step$|.*-(?:truncated_ratio|pass@\d+)$)([^/]+)": r"eval:reward/\1",
    },
)

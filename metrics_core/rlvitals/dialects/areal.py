"""AReaL's names, as of 1.0.4.

Left out: `seq_len` includes the prompt, `approx_kl` is a mean log-ratio, and `rs_filtered_fraction`
is a share rejected or a share clamped, by the mode. The timings of onloading and offloading are
means over a step's calls, and not their sums.
"""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN

AREAL = replace(
    PLAIN,
    signature=r"^(ppo_actor|grpo_actor|eval-rollout)/",
    copies={
        "ppo_actor/task_reward/avg": "reward",
        "ppo_actor/update/entropy/avg": "entropy",
        "ppo_actor/update/clip_ratio/avg": "clipfrac",
        "ppo_actor/update/dual_clip_ratio/avg": "clipfrac_dual",
        # These compare the sampler with the policy of each update, so they include its drift.
        "ppo_actor/update/compute_logp/kl_div_direct/avg": "k1",
        "ppo_actor/update/compute_logp/kl_div_taylor/avg": "k2",
        "ppo_actor/update/compute_logp/kl_div_dual/avg": "k3",
        "ppo_actor/update/grad_norm": "grad_norm",
        "ppo_actor/update/lr": "lr",
        "rollout/([^/]+)_reward": r"reward/\1",
        "eval-rollout/reward": "eval:reward",
        "eval-rollout/([^/]+)_reward": r"eval:reward/\1",
        # None of these phases is inside another, and nothing times the whole step.
        "timeperf/rollout": "seconds/generate",
        "timeperf/recompute_logp": "seconds/logprobs",
        "timeperf/ref_logp": "seconds/reference",
        "timeperf/teacher_logp": "seconds/teacher",
        "timeperf/critic_values": "seconds/values",
        "timeperf/compute_advantage": "seconds/advantages",
        "timeperf/critic_train_step": "seconds/update_critic",
        "timeperf/train_step": "seconds/update",
        "timeperf/update_weights": "seconds/sync_weights",
        "timeperf/save": "seconds/save",
        "timeperf/checkpoint_for_recover": "seconds/checkpoint",
        "timeperf/eval": "seconds/evaluate",
        # Earlier versions'.
        "grpo_actor/task_reward/avg": "reward",
        "grpo_actor/entropy/avg": "entropy",
        "grpo_actor/clip_ratio/avg": "clipfrac",
        "grpo_actor/dual_clip_ratio/avg": "clipfrac_dual",
        "grpo_actor/grad_norm": "grad_norm",
        "grpo_actor/lr": "lr",
    },
)

"""NeMo-RL's names, as of August 2026. `train/reward` and `train/grad_norm` need no entry.

Left out: `token_mult_prob_error` is the mean of e^|x|, `policy_kl_error` has the two policies the
other way round, and `is_oob_ratio` is of tokens or of sequences, by the mode.
"""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN

NEMO_RL = replace(
    PLAIN,
    signature=r"^(train/)?(token_mult_prob_error|gen_kl_error|mean_gen_tokens_per_sample)$",
    copies={
        "gen_kl_error": "k3",  # It follows `reference_policy_kl_type`, whose default is k3.
        "approx_entropy": "entropy",  # Estimated from the sampled tokens, with importance weights.
        "mean_gen_tokens_per_sample": "response_length",
        "truncation_rate": "truncated_fraction",
        "validation/accuracy": "eval:reward",  # The mean reward, whatever its range.
    },
)

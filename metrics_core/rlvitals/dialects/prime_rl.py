"""prime-rl's names, as of August 2026, and those of its earlier versions.

Left out: `masked_mismatch_kl` and `unmasked_mismatch_kl` each cover only some of the tokens.
"""

from dataclasses import replace

from rlvitals.dialects.plain import PLAIN

PRIME_RL = replace(
    PLAIN,
    signature=r"^(mismatch_kl/|is_masked/|is_truncated/|entropy/all/|optim/grad_norm$|train/agg/"
    r"|mismatch_kl$|max_off-policy$)",
    copies={
        "mismatch_kl(/all)?/mean": "k3",
        "is_masked/mean": "rejection_fraction",  # By its trust region around the sampler.
        "entropy/all/mean": "entropy",
        "optim/grad_norm": "grad_norm",
        "optim/lr": "lr",
        # The orchestrator's. The part after `all` names the agent.
        "agg/all/[^/]+/reward/mean": "reward",
        "agg/all/num_output_tokens/mean": "response_length",
        "agg/all/[^/]+/is_truncated/mean": "truncated_fraction",
        "off_policy/mean": "staleness",
        # Earlier versions'.
        "entropy/mean": "entropy",
        "reward(/all)?/mean": "reward",
        "(completion|decode)_len(/all)?/mean": "response_length",
        "is_truncated(/all)?/mean": "truncated_fraction",
        # On its console.
        "mismatch_kl": "k3",
        "truncation": "truncated_fraction",
    },
)

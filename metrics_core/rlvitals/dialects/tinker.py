"""The names of the Tinker cookbook, as of August 2026."""

from dataclasses import replace

from rlvitals.dialects.dialect import one_minus
from rlvitals.dialects.plain import PLAIN

TINKER = replace(
    PLAIN,
    signature=r"^((test/)?env/all/|optim/(kl_sample_train_v|entropy$))",
    copies={
        "env/all/reward/total": "reward",
        "env/all/ac_tokens_per_turn": "response_length",
        "env/all/by_group/frac_mixed": one_minus("zero_advantage_fraction"),
        "optim/entropy": "entropy",  # Estimated as the mean of -log q over the sampled tokens.
        "optim/kl_sample_train_v1": "k1",
        "optim/kl_sample_train_v2": "k2",
        "optim/lr": "lr",
        "test/env/all/reward/total": "eval:reward",
        "test/env/([^/]+)/reward/total": r"eval:reward/\1",
    },
)

"""ms-swift's names, as of August 2026: TRL's, with its own for entropy and mismatch.

Left out of `rollout_correction/`: `ess` is of weights clamped on both sides, which the loss does
not use, and `clipped_frac` is of tokens or of sequences, truncated or masked, by the mode.
"""

from dataclasses import replace

from rlvitals.dialects.trl import TRL

SWIFT = replace(
    TRL,
    signature=r"^(train/)?(rollout_correction/|entropy/mean$)",
    copies={
        **TRL.copies,
        "entropy/mean": "entropy",
        "rollout_correction/k3_kl": "k3",  # Each token's is capped at 10.
        "rollout_correction/kl": "k1",
    },
)

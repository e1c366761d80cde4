"""ROLL's names, as of August 2026. It shares some with verl, so its others go under `verl/`.

`@sum` says how ROLL reduces a value over ranks, and earlier versions lack it. Left out:
`actor/policykl` has the opposite sign to `policy_k1`, and `actor/train_infer_ratio_*` and
`actor/train_infer_diff_*` are mean ratios and differences of probabilities, not a KL.
"""

from dataclasses import replace

from rlvitals.dialects.dialect import one_minus
from rlvitals.dialects.verl import VERL

ROLL = replace(
    VERL,
    signature=r"^(actor/(train_infer_|approxkl|ppo_ratio_)|actor_train/|critic/entropy/mean$)",
    copies={
        "actor/train_infer_final_mask_mean": one_minus("rejection_fraction"),  # The share kept.
        "actor/approxkl(@sum)?": "approxkl",
        "actor/clipfrac(@sum)?": "clipfrac",
        "actor/ppo_ratio_clipfrac(@sum)?": "ratio_outside_fraction",  # Whatever the advantage.
        "critic/entropy/mean": "entropy",
        "tokens?/response_length/mean": "response_length",
        "actor_train/grad_norm": "grad_norm",
        "actor/lr": "lr",
        "val/score/mean": "eval:reward",
        "val_correct/all/mean": "eval:reward",
        "val_correct/([^/]+)/mean": r"eval:reward/\1",
    },
)

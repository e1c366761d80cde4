"""What a trainer's names are called here. As of verl 0.9.1 and TRL 1.20."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rlvitals import catalog
from rlvitals_service.steps import EVAL_ROLE

TRAINER_ROLE = "trainer"


@dataclass(frozen=True)
class Dialect:
    """One trainer's names.

    Attributes:
        known: The names that mean the same as a catalog metric.
        signs: Matches names that only this trainer uses.
        evaluation: Matches the start of an evaluation's names, and takes the part to drop.
    """

    prefix: str
    known: Mapping[str, str]
    signs: str
    evaluation: str

    def place(self, name: str) -> tuple[str, str]:
        """A name's role, and its name here."""
        name = composed(name)
        # A spreadsheet may change a header's case. A trainer's names hold those of data sets.
        name = name.lower() if name.isupper() or not self.prefix else name
        role, short = TRAINER_ROLE, re.sub(r"(?i)^train(er)?/(?=.)", "", name)
        if start := re.match(f"(?i)(?:{self.evaluation})(?=.)", name):
            role, short = EVAL_ROLE, name[start.end() :]
        if known := self.known.get(_plain(short)):
            return role, known
        if not self.prefix:
            return role, short if role == EVAL_ROLE else name
        return role, self.prefix + short.removeprefix(self.prefix)


# `critic/rewards/mean` includes the KL penalty. `actor/pg_clipfrac_lower` is the dual clip, not
# `clipfrac_low`. The losses depend on `loss_agg_mode`.
VERL = Dialect(
    "verl/",
    {
        "actor/pg_clipfrac": "clipfrac",
        "actor/ppo_kl": "policy_k1",
        "actor/entropy": "entropy",
        "critic/score/mean": "reward",
        "critic/vf_clipfrac": "value_clipfrac",
        "response_length/mean": "response_length",
        "response_length/clip_ratio": "truncated_fraction",
        "rollout_corr/k3_kl": "k3",
        "rollout_corr/kl": "k1",
        "rollout_corr/rollout_rs_masked_fraction": "rejection_fraction",
        "rollout_corr/rollout_rs_seq_masked_fraction": "seq_rejection_fraction",
    },
    signs=r"^(actor/(pg_|ppo_kl|entropy$)|critic/(score|rewards|vf_)|rollout_corr/|val-(core|aux)/"
    r"|response_length/(mean|clip_ratio)$|timing_s/)",
    evaluation=r"(?=val(-core|-aux)?/)",
)

# `kl` is `ref_k3` only in GRPO without bias correction. PPO's `policy/approxkl_avg` counts padding.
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
    signs=r"^(train/|eval[/_])?(clip_ratio/|completions/|frac_reward_zero_std$|sampling/sampling_"
    r"|(policy|val)/clipfrac_avg$|policy/approxkl_avg$)",
    evaluation=r"eval[/_]",
)

PLAIN = Dialect("", {name: name for name in catalog.METRICS}, "", r"(eval|val|validation)[/_]")


def recognise(names: Iterable[str]) -> Dialect:
    lowered = list(map(_plain, names))
    found = (d for d in (VERL, TRL) if any(re.match(d.signs, name) for name in lowered))
    return next(found, PLAIN)


def composed(name: str) -> str:
    """With its accents as a keyboard types them. macOS may store them as separate characters."""
    return unicodedata.normalize("NFC", name)


def _plain(name: str) -> str:
    """`Response Length` as `response_length`."""
    return "_".join(name.lower().split())

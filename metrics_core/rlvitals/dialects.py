"""Each trainer's metric names, and what they are called here. As of verl 0.9.1 and TRL 1.20.

Imports and integrations both read this table, so that a metric has one name live and imported.
To add a trainer, describe its names with a `Dialect`, and list that in `DIALECTS`.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rlvitals import catalog
from rlvitals.catalog import EVAL_ROLE, TRAINER_ROLE
from rlvitals.wire import MAX_NAME_LENGTH


@dataclass(frozen=True)
class Dialect:
    """One trainer's names.

    Attributes:
        prefix: Goes before each name that has no equivalent in the catalog.
        catalog_names: The trainer's names that mean the same as a catalog metric, and that metric.
        signature: A pattern for names that only this trainer uses, by which its files are known.
        eval_prefix: A pattern for the start of an evaluation's names. What it matches is dropped.
        copies: Patterns for whole names, and the catalog name under which each is stored as well.
            A released name never changes, so a new equivalent goes here, not in `catalog_names`.
            A catalog name that starts with `eval:` is in that role.
    """

    prefix: str
    catalog_names: Mapping[str, str]
    signature: str
    eval_prefix: str
    copies: Mapping[str, str] = field(default_factory=dict)

    def translate(self, name: str) -> tuple[str, str]:
        """The role and the metric name that one of the trainer's names is stored under."""
        name = self._in_usual_case(name)
        role, short = TRAINER_ROLE, re.sub(r"(?i)^train(er)?/(?=.)", "", name)
        if start := re.match(f"(?i)(?:{self.eval_prefix})(?=.)", name):
            role, short = EVAL_ROLE, name[start.end() :]
        if known := self.catalog_names.get(_snake_case(short)):
            return role, known
        if not self.prefix:
            return role, short if role == EVAL_ROLE else name
        return role, self.prefix + short.removeprefix(self.prefix)

    def copy_of(self, name: str) -> tuple[str, str] | None:
        """The role and the catalog name that one of the trainer's names is also stored under."""
        name = re.sub(r"(?i)^train(er)?/", "", self._in_usual_case(name))
        for pattern, template in self.copies.items():
            if found := re.fullmatch(pattern, name, re.IGNORECASE):
                role = EVAL_ROLE if template.startswith("eval:") else TRAINER_ROLE
                return role, found.expand(template.removeprefix("eval:"))[:MAX_NAME_LENGTH]
        return None

    def _in_usual_case(self, name: str) -> str:
        # A spreadsheet may change a header's case. But a trainer's names can include a data set's,
        # whose case matters, so they are lowered only if they are all in capitals.
        name = normalise(name)
        return name.lower() if name.isupper() or not self.prefix else name


_OPTIMIZER = {r"grad[_ ]norm": "grad_norm", r"lr|learning[_ ]rate": "lr"}
# Earlier versions of TRL leave out `/mean`. The names that are excluded are DPO's.
_REWARD_FUNCTION = (
    r"rewards/(?!(?:chosen|rejected|margins|accuracies)$)(.+(?=/mean$)|[^/]+$)(?:/mean)?"
)
_TRL_COPIES = _OPTIMIZER | {
    _REWARD_FUNCTION: r"reward/\1",
    rf"eval[/_]{_REWARD_FUNCTION}": r"eval:reward/\1",
}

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
    signature=r"^(actor/(pg_|ppo_kl|entropy$)|critic/(score|rewards|vf_)|rollout_corr/|val-(core|aux)/"
    r"|response_length/(mean|clip_ratio)$|timing_s/)",
    eval_prefix=r"(?=val(-core|-aux)?/)",
    copies={
        r"actor/grad[_ ]norm": "grad_norm",
        "actor/lr": "lr",
        # Each data source has one core score: `acc` if its reward function gives that.
        r"val-core/(.+)/(?:acc|reward)/mean@\d+": r"eval:reward/\1",
        "val/test_score/(.+)": r"eval:reward/\1",
    },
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
    signature=r"^(train/|eval[/_])?(clip_ratio/|completions/|frac_reward_zero_std$|sampling/sampling_"
    r"|(policy|val)/clipfrac_avg$|policy/approxkl_avg$)",
    eval_prefix=r"eval[/_]",
    copies=_TRL_COPIES,
)

# For a file from no known trainer. Its names are kept, and the catalog's are taken as they are.
PLAIN = Dialect(
    "",
    {name: name for name in catalog.METRICS if name not in catalog.FORMERLY_CUSTOM},
    signature="",
    eval_prefix=r"(eval|val|validation)[/_]",
    copies=_TRL_COPIES,
)

# `eval/<data set>` is a mean reward. Its other figures add `-truncated_ratio`, `-pass@1` or a `/`.
SLIME = replace(
    PLAIN,
    signature=r"^(train/lr-pg_0|rollout/raw_reward)$",
    copies={
        "grad_norm": "grad_norm",
        "lr-pg_0": "lr",
        r"eval/(?!step$|.*-(?:truncated_ratio|pass@\d+)$)([^/]+)": r"eval:reward/\1",
    },
)

AREAL = replace(
    PLAIN,
    signature=r"^(ppo_actor|eval-rollout)/",
    copies={
        "ppo_actor/update/grad_norm": "grad_norm",
        "ppo_actor/update/lr": "lr",
        "rollout/([^/]+)_reward": r"reward/\1",
        "eval-rollout/reward": "eval:reward",
        "eval-rollout/([^/]+)_reward": r"eval:reward/\1",
    },
)

DIALECTS = (VERL, TRL, SLIME, AREAL)


def recognise(names: Iterable[str]) -> Dialect:
    """The first dialect whose signature is among a file's names."""
    keys = list(map(_snake_case, names))
    found = (each for each in DIALECTS if any(re.match(each.signature, key) for key in keys))
    return next(found, PLAIN)


def component_name(component: object) -> str:
    """The metric for one part of the reward. A long name is cut to what a push allows."""
    return normalise(f"{catalog.COMPONENT_PREFIX}{component}")[:MAX_NAME_LENGTH]


def normalise(name: str) -> str:
    """In Unicode's composed form (NFC), because macOS may store accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def _snake_case(name: str) -> str:
    """`Response Length` as `response_length`."""
    return "_".join(name.lower().split())
